"""Shutting connections that were found by their file descriptors."""

import os
import socket

import pytest

from kubecollective_worker.host import sockets


@pytest.mark.parametrize("reused", [False, True])
def test_a_socket_that_has_taken_a_listed_ones_number_is_left_alone(reused):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as listed,
        socket.create_connection(server.getsockname()) as other,
    ):
        found = {listed.fileno(): os.readlink(f"/proc/self/fd/{listed.fileno()}")}
        if reused:
            os.dup2(other.fileno(), listed.fileno())
        sockets.shut(found)
        if reused:
            assert listed.send(b".") == 1
        else:
            with pytest.raises(BrokenPipeError):
                listed.send(b".")
