"""Tunnels and files through a real port-forward, to pods on two nodes."""

import os
from concurrent.futures import ThreadPoolExecutor

from kubecollective.client.tunnels import open_tunnel


def test_a_tunnel_carries_both_directions_at_once_and_half_closes(group):
    data = os.urandom(32 << 20)
    with ThreadPoolExecutor() as pool, open_tunnel(group._coordinator, "", 1, "echo", {}) as tunnel:
        pool.submit(lambda: (tunnel.send(data), tunnel.half_close()))
        assert b"".join(iter(tunnel.receive, b"")) == data
    assert tunnel.reply["rank"] == 1
