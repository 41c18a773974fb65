"""How a pod's leader hands the shared memory and the inboxes to the pod's other processes.

They travel as descriptors over an abstract Unix socket, so nothing is left in any file system.
Any process in the network namespace can connect to one, so a caller must show the ticket's secret.
"""

import contextlib
import hmac
import os
import secrets
import socket
from collections.abc import Sequence
from typing import NamedTuple

from . import segment
from .mail import Premises, adopt

_GREETING_SECONDS = 5.0


class Ticket(NamedTuple):
    address: str
    secret: str


class Reception:
    """Listens from the start, because the ticket is published before the leader is known."""

    def __init__(self, timeout: float) -> None:
        self.ticket = Ticket(f"kubecollective-{secrets.token_hex(8)}", secrets.token_hex(16))
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.settimeout(timeout)
        self._listener.bind(f"\0{self.ticket.address}")
        self._listener.listen(socket.SOMAXCONN)

    def close(self) -> None:
        self._listener.close()

    def host(self, ranks: Sequence[int], relayed: bool) -> tuple[Premises, list[socket.socket]]:
        """Admit the other ranks, and the relay. Return the leader's inbox, then the gateway's."""
        memory = segment.allocate(len(ranks), relayed)
        try:
            pairs = [
                [adopt(end.detach()) for end in socket.socketpair(type=socket.SOCK_SEQPACKET)]
                for _ in range(len(ranks) + relayed)
            ]
            doors = [door for door, _ in pairs]
            waiting = set(range(1, len(pairs)))
            while waiting:
                with self._listener.accept()[0] as caller:
                    if (index := self._identify(caller)) in waiting:
                        ends = doors + [pairs[index][1]] * (index < len(ranks))
                        for descriptor in [memory, *(end.fileno() for end in ends)]:
                            socket.send_fds(caller, [b"."], [descriptor])
                        waiting.remove(index)
            for _, reader in pairs[1 : len(ranks)]:
                reader.close()
            premises = Premises(ranks, 0, segment.Segment(memory, len(ranks), relayed), doors)
            return premises, [reader for _, reader in pairs[:1] + pairs[len(ranks) :]]
        finally:
            os.close(memory)

    def _identify(self, caller: socket.socket) -> int:
        caller.settimeout(_GREETING_SECONDS)
        with contextlib.suppress(OSError, ValueError):
            secret, index = caller.recv(256).split()
            if hmac.compare_digest(secret, self.ticket.secret.encode()):
                return int(index)
        return -1


def enter(
    ticket: Ticket, ranks: Sequence[int], index: int, relayed: bool, timeout: float
) -> tuple[Premises, list[socket.socket]]:
    """The other side of `Reception.host`. The relay gets no inbox; a rank gets its own."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as leader:
        leader.settimeout(timeout)
        leader.connect(f"\0{ticket.address}")
        leader.send(f"{ticket.secret} {index}".encode())
        memory = _receive(leader)
        try:
            doors = [adopt(_receive(leader)) for _ in range(len(ranks) + relayed)]
            readers = [adopt(_receive(leader))] if index < len(ranks) else []
            mapped = segment.Segment(memory, len(ranks), relayed)
            return Premises(ranks, index, mapped, doors), readers
        finally:
            os.close(memory)


def _receive(leader: socket.socket) -> int:
    data, descriptors, _, _ = socket.recv_fds(leader, 1, 1)
    if not data:
        raise ConnectionResetError("the pod's leader hung up")
    if not descriptors:
        raise OSError("too many open files; raise `ulimit -n`")
    return descriptors[0]
