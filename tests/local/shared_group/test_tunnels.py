"""Tunnels to a real agent, through a real coordinator."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import kubecollective as kc
from kubecollective.client.tunnels import open_tunnel


def echo(group, rank=0):
    return open_tunnel(group._coordinator, "", rank, "echo", {})


def test_a_tunnel_leads_to_its_rank_while_that_holds_the_gil(local_group, tmp_path):
    def hold(ctx, fifo):
        import ctypes

        if ctx.rank == 2:
            with open(fifo) as pipe:
                ctypes.PyDLL(None).read(pipe.fileno(), ctypes.create_string_buffer(1), 1)
        return os.getpid(), os.getcwd()

    os.mkfifo(fifo := tmp_path / "fifo")
    call = local_group.submit(hold, fifo)
    with fifo.open("w"), echo(local_group, 2) as tunnel:
        tunnel.send(b"hello")
        assert tunnel.receive() == b"hello"
    pid, folder = call.result()[2]
    assert tunnel.reply == {"rank": 2, "pid": pid, "folder": folder}


def test_both_directions_flow_at_once_and_end_separately(local_group):
    data = os.urandom(32 << 20)
    with ThreadPoolExecutor() as pool, echo(local_group) as tunnel:
        pool.submit(lambda: (tunnel.send(data), tunnel.half_close()))
        assert b"".join(iter(tunnel.receive, b"")) == data
        assert tunnel.receive() == b""


def test_closing_ends_a_blocked_receive(local_group):
    with ThreadPoolExecutor() as pool:
        with echo(local_group) as tunnel:
            receiving = pool.submit(tunnel.receive)
        with pytest.raises(OSError):
            receiving.result(30)


@pytest.mark.parametrize(
    ("role", "rank", "service", "said"),
    [
        ("", 3, "echo", "has no rank 3, only ranks 0-2"),
        ("", -1, "echo", "has no rank -1"),
        ("a&b", 0, "echo", "has no role 'a&b'"),
        ("", 0, "of-a-later-release", "runs an earlier release"),
    ],
)
def test_a_refusal_says_why(local_group, role, rank, service, said):
    with pytest.raises(kc.Error, match=said):
        open_tunnel(local_group._coordinator, role, rank, service, {})
