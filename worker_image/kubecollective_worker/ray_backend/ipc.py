"""Message passing between the processes of one pod, over Unix sockets and shared memory.

Each rank has an inbox: a socket that all the others write datagrams to. A datagram holds a chunk's
metadata, and either its bytes or their place in the sender's outbox in shared memory. The kernel
hangs up an inbox when its reader dies, which is how a death is noticed at once.

Index `len(ranks)` stands for the other pods: its inbox is the gateway's, its outbox the relay's.
"""

import os
import pickle
import select
import socket
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .group_state import POLL_SECONDS, PeerExit
from .segment import BROKEN, CAUSE_BYTES, COMPLETED, DESTROYED, PRESENT, STATE, ChunkBuffer, Segment

_INLINE_BYTES = 8192  # a chunk up to this size is sent inside the datagram
_EXIT_REASONS = {PRESENT: "died", DESTROYED: "left the group", BROKEN: "was aborted or failed"}

Bytes = bytes | bytearray | memoryview


class ChunkMetadata(NamedTuple):
    """Describes one chunk of a message. With no `destination`, it is an `exit_notice`."""

    source: int
    destination: int | None
    tag: Hashable
    number: int = 0  # counts the messages from the source to the destination
    content: str = ""  # such as "4 x float32"
    total: int = 0  # the bytes of the whole message
    offset: int = 0  # of this chunk in the message


def exit_notice(ranks: Sequence[int], peer_exit: PeerExit) -> ChunkMetadata:
    """A message that tells every receiver that `ranks` have exited. Its content is in `tag`."""
    return ChunkMetadata(ranks[0], None, (tuple(ranks), peer_exit))


@dataclass(frozen=True)
class SharedResources:
    """The memory and sockets that a pod's processes share, and this process's index in the pod."""

    ranks: Sequence[int]
    index: int
    segment: Segment
    inbox_writers: Sequence[socket.socket]  # the writing end of every inbox

    def peer_exit(self, index: int) -> PeerExit:
        """The exit of the rank at `index`, read from shared memory once its inbox has hung up."""
        region = self.segment.regions[index]
        state, cause = region.counters[STATE], bytes(region.cause).rstrip(b"\0").decode()
        return PeerExit(region.counters[COMPLETED], _EXIT_REASONS[state], state == DESTROYED, cause)

    def publish_exit(self, state: int, cause: str) -> None:
        """Leave what `peer_exit` reads. Call it before hanging up this rank's inbox."""
        region, text = self.segment.regions[self.index], cause.encode()[:CAUSE_BYTES]
        region.counters[STATE] = state
        region.cause[: len(text)] = text


class Outbox:
    """Sends chunks to the pod's inboxes. Not thread-safe."""

    def __init__(self, resources: SharedResources) -> None:
        self._resources = resources
        self._buffers = resources.segment.outboxes[resources.index]
        self._receivers = [0] * len(self._buffers)
        self._next_buffer = 0
        self.capacity = len(self._buffers[0].data)

    def post(
        self, index: int, metadata: ChunkMetadata, parts: Sequence[Bytes], check: Callable[[], None]
    ) -> bool:
        """Send one chunk to inbox `index`. Return False if its reader is gone.

        `check` is called while blocked, and may raise to give up.
        """
        body: Any
        if sum(map(len, parts)) <= _INLINE_BYTES:
            body = b"".join(parts)
        else:
            buffer_index = self._acquire_buffer(index, check)
            end = 0
            for part in parts:
                self._buffers[buffer_index].data[end : end + len(part)] = part
                end += len(part)
            body = (self._resources.index, buffer_index, end)
        return send_datagram(self._resources.inbox_writers[index], metadata, body, check)

    def _acquire_buffer(self, index: int, check: Callable[[], None]) -> int:
        buffer_index = self._next_buffer
        free = self._buffers[buffer_index].free
        while free.try_wait() and not free.sleep():
            receiver = self._resources.inbox_writers[self._receivers[buffer_index]]
            if _poll_socket(receiver, 0, seconds=0):
                free.try_wait()  # its receiver has exited, perhaps just after freeing it
                break
            check()
        self._receivers[buffer_index] = index
        self._next_buffer = (buffer_index + 1) % len(self._buffers)
        return buffer_index


def send_datagram(
    writer: socket.socket, metadata: ChunkMetadata, body: Any, check: Callable[[], None]
) -> bool:
    """Write to an inbox, calling `check` while it is full. Return False if its reader is gone."""
    datagram = pickle.dumps((tuple(metadata), body))
    while True:
        try:
            writer.send(datagram, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        except BlockingIOError:
            check()
            _poll_socket(writer, select.POLLOUT, POLL_SECONDS)
        except ConnectionError:
            return False
        else:
            return True


class Inbox:
    """Receives chunks, and watches other inboxes for a hang-up. Use it from one thread."""

    def __init__(
        self, resources: SharedResources, reader: socket.socket, watched: Sequence[int]
    ) -> None:
        self._resources = resources
        self._reader = reader
        self._watched = {resources.inbox_writers[index].fileno(): index for index in watched}
        self._poll = select.poll()
        self._poll.register(reader, select.POLLIN)
        for descriptor in self._watched:
            self._poll.register(descriptor, 0)  # a hang-up is always reported

    def wait(self, seconds: float | None = None) -> list[int]:
        """Wait for a chunk or a hang-up, and return the watched inboxes that have just hung up.

        Their owners' last messages may still be unread: `drain` before acting on this.
        """
        events = self._poll.poll(None if seconds is None else seconds * 1000)
        closed = [descriptor for descriptor, _ in events if descriptor in self._watched]
        for descriptor in closed:
            self._poll.unregister(descriptor)
        # A rank that has failed may have done so because another died, so that one is named first.
        regions = self._resources.segment.regions
        return sorted(
            map(self._watched.pop, closed),
            key=lambda index: index < len(regions) and regions[index].counters[STATE] == BROKEN,
        )

    def drain(self) -> Iterator[tuple[ChunkMetadata, Bytes, ChunkBuffer | None]]:
        """Yield each waiting chunk, with the buffer that the caller must free after copying it."""
        while True:
            try:
                datagram = self._reader.recv(8 * _INLINE_BYTES, socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            if not datagram:
                return
            fields, body = pickle.loads(datagram)
            if isinstance(body, bytes):
                yield ChunkMetadata(*fields), body, None
            else:
                sender, buffer_index, length = body
                chunk_buffer = self._resources.segment.outboxes[sender][buffer_index]
                yield ChunkMetadata(*fields), chunk_buffer.data[:length], chunk_buffer

    def hang_up(self) -> None:
        if self._reader.fileno() >= 0:
            self._reader.shutdown(socket.SHUT_RDWR)


def wait_for_hang_up(writer: socket.socket) -> None:
    _poll_socket(writer, 0, seconds=-1)


def _poll_socket(writer: socket.socket, events: int, seconds: float) -> bool:
    poll = select.poll()
    poll.register(writer, events)
    return bool(poll.poll(seconds * 1000))


class _InboxSocket(socket.socket):
    """A socket that is closed only when it is garbage collected.

    If it were closed while another thread uses it, its descriptor number could be reused.
    """

    def __del__(self) -> None:
        self.close()


_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def inbox_socket(descriptor: int) -> socket.socket:
    """Wrap one end of an inbox so that no child process keeps it open and hides our death."""
    os.set_inheritable(descriptor, False)
    wrapped = _InboxSocket(fileno=descriptor)
    wrapped.setblocking(True)  # whatever `socket.setdefaulttimeout` says
    _sockets.add(wrapped)
    return wrapped


def _close_in_child() -> None:
    for inherited in list(_sockets):
        inherited.close()


os.register_at_fork(after_in_child=_close_in_child)
