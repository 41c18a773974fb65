"""Messages between the processes of one pod: the bytes in shared memory, the news on a socket.

Each rank has an inbox, a socket that all the others write to. The kernel hangs it up when its
reader dies, which is how a death is noticed at once. Index `len(ranks)` is the outside world: the
inbox there is the gateway's, and the outbox is the relay's.
"""

import os
import pickle
import select
import socket
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .roster import POLL_SECONDS, Departure
from .segment import BROKEN, COMPLETED, DESTROYED, PRESENT, STATE, Cell, Segment

_INLINE_BYTES = 8192  # a chunk this small travels in the datagram
_HOW = {PRESENT: "died", DESTROYED: "left the group", BROKEN: "was severed or failed"}

Bytes = bytes | bytearray | memoryview


class Envelope(NamedTuple):
    """Describes one chunk. Without a `destination` it is a notice for all, and `tag` says what."""

    source: int
    destination: int | None
    tag: Hashable
    number: int = 0  # counts the messages from the source to the destination
    content: str = ""  # such as "4 x float32"
    total: int = 0
    offset: int = 0


def notice(ranks: Sequence[int], departure: Departure) -> Envelope:
    return Envelope(ranks[0], None, (tuple(ranks), departure))


@dataclass(frozen=True)
class Premises:
    """What a process gets on entering a pod's part of a group."""

    ranks: Sequence[int]
    index: int
    segment: Segment
    doors: Sequence[socket.socket]  # the writing end of every inbox

    def departure(self, index: int) -> Departure:
        """Why and when the rank whose inbox has hung up left."""
        counters = self.segment.seats[index].counters
        return Departure(counters[COMPLETED], _HOW[counters[STATE]], counters[STATE] == DESTROYED)


class Outbox:
    """Not thread-safe. `check` is called while blocked, and may raise to give up."""

    def __init__(self, premises: Premises) -> None:
        self._premises = premises
        self._cells = premises.segment.outboxes[premises.index]
        self._holders = [0] * len(self._cells)
        self._turn = 0
        self.capacity = len(self._cells[0].data)

    def post(
        self, index: int, envelope: Envelope, parts: Sequence[Bytes], check: Callable[[], None]
    ) -> bool:
        """Leave one chunk in an inbox. False means that nobody reads it any more."""
        body: Any
        if sum(map(len, parts)) <= _INLINE_BYTES:
            body = b"".join(parts)
        else:
            turn = self._claim(index, check)
            end = 0
            for part in parts:
                self._cells[turn].data[end : end + len(part)] = part
                end += len(part)
            body = (self._premises.index, turn, end)
        return knock(self._premises.doors[index], envelope, body, check)

    def _claim(self, index: int, check: Callable[[], None]) -> int:
        turn = self._turn
        free = self._cells[turn].free
        while free.try_wait() and not free.sleep():
            if _ready(self._premises.doors[self._holders[turn]], 0, seconds=0):
                free.try_wait()  # the holder has hung up, perhaps just after giving it back
                break
            check()
        self._holders[turn] = index
        self._turn = (turn + 1) % len(self._cells)
        return turn


def knock(door: socket.socket, envelope: Envelope, body: Any, check: Callable[[], None]) -> bool:
    datagram = pickle.dumps((tuple(envelope), body))
    while True:
        try:
            door.send(datagram, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        except BlockingIOError:
            check()
            _ready(door, select.POLLOUT, POLL_SECONDS)
        except ConnectionError:
            return False
        else:
            return True


class Inbox:
    """Read by one thread."""

    def __init__(self, premises: Premises, reader: socket.socket, watched: Sequence[int]) -> None:
        self._premises = premises
        self._reader = reader
        self._watched = {premises.doors[index].fileno(): index for index in watched}
        self._poll = select.poll()
        self._poll.register(reader, select.POLLIN)
        for descriptor in self._watched:
            self._poll.register(descriptor, 0)  # a hang-up is always reported

    def wait(self, seconds: float | None = None) -> list[int]:
        """Wait for anything to happen, and return the watched inboxes that have just hung up.

        Their last messages may still be unread: `drain` before acting on this.
        """
        events = self._poll.poll(None if seconds is None else seconds * 1000)
        closed = [descriptor for descriptor, _ in events if descriptor in self._watched]
        for descriptor in closed:
            self._poll.unregister(descriptor)
        return [self._watched.pop(descriptor) for descriptor in closed]

    def drain(self) -> Iterator[tuple[Envelope, Bytes, Cell | None]]:
        """Each waiting chunk, with the cell that the caller must free once it has the bytes."""
        while True:
            try:
                datagram = self._reader.recv(8 * _INLINE_BYTES, socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            if not datagram:
                return
            fields, body = pickle.loads(datagram)
            if isinstance(body, bytes):
                yield Envelope(*fields), body, None
            else:
                sender, turn, length = body
                cell = self._premises.segment.outboxes[sender][turn]
                yield Envelope(*fields), cell.data[:length], cell

    def hang_up(self) -> None:
        if self._reader.fileno() >= 0:
            self._reader.shutdown(socket.SHUT_RDWR)


def await_hang_up(door: socket.socket) -> None:
    _ready(door, 0, seconds=-1)


def _ready(door: socket.socket, events: int, seconds: float) -> bool:
    poll = select.poll()
    poll.register(door, events)
    return bool(poll.poll(seconds * 1000))


class _End(socket.socket):
    """Closes with its last user: closed under another thread, its number could be reused."""

    def __del__(self) -> None:
        self.close()


_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def adopt(descriptor: int) -> socket.socket:
    """Wrap one end of an inbox, such that no child process keeps it open and hides our death."""
    os.set_inheritable(descriptor, False)
    adopted = _End(fileno=descriptor)
    adopted.setblocking(True)  # whatever `socket.setdefaulttimeout` says
    _sockets.add(adopted)
    return adopted


def _close_in_child() -> None:
    for inherited in list(_sockets):
        inherited.close()


os.register_at_fork(after_in_child=_close_in_child)
