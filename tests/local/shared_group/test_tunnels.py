"""Tunnels to a real agent, through a real coordinator."""

import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil
import pytest

import kubecollective as kc
from hack.waiting import wait_for
from kubecollective.client.tunnels import open_tunnel


@contextmanager
def echo(group, rank=0):
    """A tunnel to `cat`, by way of a port on the pod's localhost, which is this host's."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = {"port": listener.getsockname()[1]}
        tunnel = open_tunnel(group._coordinator, "", rank, "port", port)
        with listener.accept()[0] as connection:
            cat = subprocess.Popen("cat", stdin=connection, stdout=connection)
    with cat, tunnel:
        yield tunnel


def test_a_tunnel_opens_while_its_rank_holds_the_gil(group, tmp_path):
    def hold(ctx, fifo):
        import ctypes

        if ctx.rank == 2:
            with open(fifo) as pipe:
                ctypes.PyDLL(None).read(pipe.fileno(), ctypes.create_string_buffer(1), 1)

    os.mkfifo(fifo := tmp_path / "fifo")
    call = group.submit(hold, fifo)
    with fifo.open("w"), echo(group, 2) as tunnel:
        tunnel.send(b"hello")
        assert tunnel.receive() == b"hello"
    call.result()


def test_both_directions_flow_at_once_and_end_separately(group):
    data = os.urandom(32 << 20)
    with ThreadPoolExecutor() as pool, echo(group) as tunnel:
        pool.submit(lambda: (tunnel.send(data), tunnel.half_close()))
        assert b"".join(iter(tunnel.receive, b"")) == data
        assert tunnel.receive() == b""


def test_closing_ends_a_blocked_receive(group):
    with ThreadPoolExecutor() as pool:
        with echo(group) as tunnel:
            receiving = pool.submit(tunnel.receive)
        with pytest.raises(OSError):
            receiving.result(30)


def test_many_tunnels_leave_no_socket_in_the_coordinator_or_the_agent(group):
    def held():
        """The open ends of the connections to the coordinator."""
        ends = [(each.laddr, each.raddr) for each in psutil.net_connections() if each.pid]
        return {pair for pair in ends if port in (address[1] for address in pair if address)}

    def open_one(_):
        return open_tunnel(group._coordinator, "", 0, "read_files", nothing)

    address = group.rank(0).run(lambda _: os.environ["KUBECOLLECTIVE_COORDINATOR"])
    port, nothing = int(address.rpartition(":")[2]), {"path": ".", "folder_id": ""}
    before = held()
    with ThreadPoolExecutor(20) as pool, ExitStack() as stack:
        for tunnel in pool.map(open_one, range(100)):
            stack.enter_context(tunnel)
        added = held() - before
        assert len(added) >= 400
    wait_for(lambda: len(held() & added) <= len(added) - 400, "all four ends of each to close")


@pytest.mark.parametrize(
    ("role", "rank", "service", "said"),
    [
        ("", 3, "layout", "has no rank 3, only ranks 0-2"),
        ("", -1, "layout", "has no rank -1"),
        ("a&b", 0, "layout", "has no role 'a&b'"),
        ("", 0, "of-a-later-release", "runs an earlier release"),
    ],
)
def test_a_refusal_says_why(group, role, rank, service, said):
    with pytest.raises(kc.Error, match=said):
        open_tunnel(group._coordinator, role, rank, service, {})
