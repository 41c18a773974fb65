"""The coordinator's copy between two real TCP connections ends whenever either peer is gone."""

import contextlib
import ctypes
import socket
import struct

import pytest

from hack.waiting import wait_for
from kubecollective_worker.contracts.tunnels import KEEPALIVE, LENGTH, read_exactly
from kubecollective_worker.coordinator import tunnel_copy

SO_ATTACH_FILTER = 26


@pytest.fixture
def tunnel(monkeypatch):
    """The copy, and the far ends of its connections by name."""
    monkeypatch.setattr(tunnel_copy, "_KEEPALIVE_SECONDS", 0.02)
    monkeypatch.setattr(tunnel_copy, "_MOST_RETRIES", 2)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname(), 30) as client,
        socket.create_connection(listener.getsockname(), 30) as pod,
    ):
        copy = tunnel_copy.TunnelCopy(listener.accept()[0], listener.accept()[0])
        yield copy, {"client": client, "pod": pod}
    wait_for(lambda: copy.ended, "the copy's end", interval=0.01)


def vanish(connection):
    """Have this socket drop every packet, as a lost node does."""
    return_nothing = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
    program = struct.pack("HP", 1, ctypes.addressof(return_nothing))
    connection.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, program)


def send_until_blocked(client):
    client.settimeout(0.1)
    with contextlib.suppress(TimeoutError):
        client.sendall(LENGTH.pack(1 << 30))
        while True:
            client.sendall(bytes(1 << 20))
    client.settimeout(30)


@pytest.mark.parametrize("lost", ["client", "pod"])
def test_a_peer_that_vanishes_with_bytes_on_their_way_ends_it(tunnel, lost):
    copy, ends = tunnel
    vanish(ends[lost])
    if lost == "pod":
        send_until_blocked(ends["client"])
    wait_for(lambda: copy.ended, "the copy's end", timeout=30, interval=0.01)


def test_a_pod_that_does_not_read_keeps_it_until_the_client_closes(tunnel):
    copy, ends = tunnel
    send_until_blocked(ends["client"])
    for _ in range(50):  # Longer than two retries take.
        assert read_exactly(ends["client"].recv, LENGTH.size) == LENGTH.pack(KEEPALIVE)
    ends["client"].close()
    wait_for(lambda: copy.ended, "the copy's end", timeout=30, interval=0.01)
