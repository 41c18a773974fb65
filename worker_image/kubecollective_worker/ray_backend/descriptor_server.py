"""Passes a pod's shared memory and inbox sockets from its leader to its other processes.

They are sent as file descriptors over an abstract Unix socket, so nothing is left in any file
system. Any process in the network namespace can connect to one, so a client must present a secret.
"""

import contextlib
import hmac
import os
import secrets
import socket
from collections.abc import Sequence
from typing import NamedTuple

from . import segment
from .ipc import SharedResources, inbox_socket

_HANDSHAKE_SECONDS = 5.0


class DescriptorEndpoint(NamedTuple):
    """The abstract socket address of a `DescriptorServer`, and the secret that it requires."""

    address: str
    secret: str


class DescriptorServer:
    """Creates a pod's shared resources, and sends their descriptors to each local process.

    Every rank listens from the start, since endpoints are published before the leader is known.
    """

    def __init__(self, timeout: float) -> None:
        self.endpoint = DescriptorEndpoint(
            f"kubecollective-{secrets.token_hex(8)}", secrets.token_hex(16)
        )
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.settimeout(timeout)
        self._listener.bind(f"\0{self.endpoint.address}")
        self._listener.listen(socket.SOMAXCONN)

    def close(self) -> None:
        self._listener.close()

    def serve(
        self, ranks: Sequence[int], multi_pod: bool
    ) -> tuple[SharedResources, list[socket.socket]]:
        """Serve the other ranks and the relay, on the leader.

        Return the resources, and the reading ends of the leader's inbox and the gateway's.
        """
        memory = segment.allocate(len(ranks), multi_pod)
        try:
            pairs = [
                [
                    inbox_socket(end.detach())
                    for end in socket.socketpair(type=socket.SOCK_SEQPACKET)
                ]
                for _ in range(len(ranks) + multi_pod)
            ]
            inbox_writers = [writer for writer, _ in pairs]
            waiting = set(range(1, len(pairs)))
            while waiting:
                with self._listener.accept()[0] as connection:
                    if (index := self._authenticate(connection)) in waiting:
                        ends = inbox_writers + [pairs[index][1]] * (index < len(ranks))
                        for descriptor in [memory, *(end.fileno() for end in ends)]:
                            socket.send_fds(connection, [b"."], [descriptor])
                        waiting.remove(index)
            for _, reader in pairs[1 : len(ranks)]:
                reader.close()
            resources = SharedResources(
                ranks, 0, segment.Segment(memory, len(ranks), multi_pod), inbox_writers
            )
            return resources, [reader for _, reader in pairs[:1] + pairs[len(ranks) :]]
        finally:
            os.close(memory)

    def _authenticate(self, connection: socket.socket) -> int:
        """The index in the pod that the client claims, or -1 unless it presents the secret."""
        connection.settimeout(_HANDSHAKE_SECONDS)
        with contextlib.suppress(OSError, ValueError):
            secret, index = connection.recv(256).split()
            if hmac.compare_digest(secret, self.endpoint.secret.encode()):
                return int(index)
        return -1


def fetch_resources(
    endpoint: DescriptorEndpoint, ranks: Sequence[int], index: int, multi_pod: bool, timeout: float
) -> tuple[SharedResources, list[socket.socket]]:
    """The client of `DescriptorServer.serve`. A rank gets its inbox's reader; the relay none."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as leader:
        leader.settimeout(timeout)
        leader.connect(f"\0{endpoint.address}")
        leader.send(f"{endpoint.secret} {index}".encode())
        memory = _receive_descriptor(leader)
        try:
            inbox_writers = [
                inbox_socket(_receive_descriptor(leader)) for _ in range(len(ranks) + multi_pod)
            ]
            readers = [inbox_socket(_receive_descriptor(leader))] if index < len(ranks) else []
            mapped = segment.Segment(memory, len(ranks), multi_pod)
            return SharedResources(ranks, index, mapped, inbox_writers), readers
        finally:
            os.close(memory)


def _receive_descriptor(leader: socket.socket) -> int:
    data, descriptors, _, _ = socket.recv_fds(leader, 1, 1)
    if not data:
        raise ConnectionResetError("the pod's leader closed the connection")
    if not descriptors:
        raise OSError("too many open files; raise `ulimit -n`")
    return descriptors[0]
