"""Point-to-point transport: tagged sends and receives between any two ranks.

A thread drains the rank's inbox continuously, so a send never waits for its receive and the relay
never waits for a slow rank. A message goes straight into the buffer of a receive that is already
posted, and is kept in memory otherwise. The same thread records the exits of other ranks.

Between pods a message goes through `direct_messages`, or without a mesh, through the gateway.
"""

from __future__ import annotations

import collections
import queue
import socket
import sys
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

from .direct_messages import DirectMessages
from .gloo_mesh import Mesh, start_thread
from .group_state import GroupState, PeerExit
from .ipc import Bytes, ChunkMetadata, Inbox, Outbox, SharedResources
from .layout import Layout
from .segment import BROKEN, RELAY_CHUNK_BYTES

if TYPE_CHECKING:
    from .gateway import Gateway, RelayCall

_CHUNKS_IN_FLIGHT = 4
#: The tag with which a rank asks another to start receiving its direct messages.
_LISTEN = ("listen",)


@dataclass(eq=False)
class RecvRequest:
    """A posted receive. With no `buffer`, it accepts a message of any size and sets `buffer`."""

    source: int | None
    tag: Hashable
    buffer: memoryview | None = None
    content: str = ""
    on_done: Callable[[RecvRequest], None] | None = None
    error: Exception | None = None
    pending: threading.Lock = field(default_factory=threading.Lock)  # held until it is done

    def matches(self, metadata: ChunkMetadata) -> bool:
        return self.tag == metadata.tag and self.source in (None, metadata.source)

    def fits(self, metadata: ChunkMetadata) -> bool:
        return self.content == metadata.content and (
            self.buffer is None or len(self.buffer) == metadata.total
        )

    def finish(self) -> None:
        self.pending.release()
        if self.on_done:
            self.on_done(self)


@dataclass(eq=False)
class _Message:
    """An incoming message, reassembled from its chunks."""

    metadata: ChunkMetadata
    buffer: memoryview
    request: RecvRequest | None
    filled: int = 0


class PointToPointTransport:
    """One rank's sends and receives. Only a leader has a `gateway`; others send through it."""

    def __init__(
        self,
        layout: Layout,
        state: GroupState,
        resources: SharedResources,
        reader: socket.socket,
        gateway: Gateway | None,
        mesh: Mesh | None,
    ) -> None:
        self._layout = layout
        self._state = state
        self._resources = resources
        self._gateway = gateway
        self._mesh = mesh
        self._direct = DirectMessages(state, mesh, self._store_direct) if mesh else None

        self._send_lock = threading.Lock()
        self._direct_locks = [threading.Lock() for _ in range(layout.world_size)]
        self._outbox = Outbox(resources)
        self._sent: collections.Counter[int] = collections.Counter()

        # Buffers belong to callers who may free them after an error. So they are written only
        # under this lock, and never once the group is broken.
        self._lock = threading.Lock()
        self._posted: list[RecvRequest] = []
        self._arriving: dict[int, _Message] = {}
        self._unmatched: list[_Message] = []
        self._received: collections.Counter[int] = collections.Counter()
        others = [
            index for index in range(len(resources.inbox_writers)) if index != resources.index
        ]
        self._inbox = Inbox(resources, reader, others)
        self._thread = threading.Thread(target=self._serve, name="ray-transport", daemon=True)
        self._to_finish: queue.SimpleQueue[RecvRequest | None] = queue.SimpleQueue()
        self._thread.start()
        if mesh:
            start_thread("ray-callbacks", self._finish_direct)

    def send(self, destination: int, tag: Hashable, data: memoryview, content: str = "") -> None:
        """Send a message. Return once it is sure to arrive, even if this process exits."""
        self._state.check_usable()
        if destination in self._state.exited:
            raise self._state.peer_gone_error(destination)
        if self._direct and self._layout.pod_of[destination] != self._layout.pod:
            self._send_direct(self._direct, destination, tag, data, content)
            return
        check = self._timeout_check(destination)
        for client, call in self.start_send(destination, tag, data, content):
            while not client.wait_done(call):
                check()

    def start_send(
        self, destination: int, tag: Hashable, data: memoryview, content: str = ""
    ) -> list[RelayCall]:
        """Copy the message out of `data`, and return the Ray calls that are still in flight."""
        with self._send_lock:
            return self._send_chunks(self._number(destination, tag, data, content), data)

    def post_recv(self, request: RecvRequest) -> RecvRequest:
        """Post a receive. It finishes at once if its message is here or its sender is gone."""
        request.pending.acquire()
        with self._lock:
            self._state.check_usable()
            message = next((m for m in self._unmatched if request.matches(m.metadata)), None)
            if message:
                self._unmatched.remove(message)
                self._deliver(message, request)
            elif (error := self._sender_gone_error(request)) is not None:
                request.error = error
            else:
                self._posted.append(request)
                return request
        request.finish()
        return request

    def leave(self, status: int, reason: str) -> None:
        """Take this rank out of the group, and fail its receives. Only the first reason counts.

        Once it has returned, nothing reads or writes the memory of this rank's operations.
        """
        failed = []
        with self._lock:
            if not self._state.broken:
                self._state.broken = reason
                self._resources.publish_exit(status, self._state.cause)
                self._inbox.hang_up()
                self._to_finish.put(None)
                failed = self._posted + [m.request for m in self._arriving.values() if m.request]
                self._posted, self._arriving, self._unmatched = [], {}, []
        if self._mesh:
            self._mesh.close()
        for request in failed:
            request.error = RuntimeError(reason)
            request.finish()

    def join(self) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _number(
        self, destination: int, tag: Hashable, data: memoryview, content: str
    ) -> ChunkMetadata:
        self._sent[destination] += 1
        number = self._sent[destination]
        return ChunkMetadata(self._layout.rank, destination, tag, number, content, len(data))

    def _send_chunks(self, message: ChunkMetadata, data: memoryview) -> list[RelayCall]:
        layout, destination = self._layout, cast(int, message.destination)
        pod, check = layout.pod_of[destination], self._timeout_check(destination)
        gateway = self._gateway if pod != layout.pod else None
        index = layout.pod_ranks.index(destination) if pod == layout.pod else -1
        chunk_bytes = RELAY_CHUNK_BYTES if gateway else self._outbox.capacity
        calls: list[RelayCall] = []
        for offset in range(0, len(data) or 1, chunk_bytes):
            metadata, chunk = message._replace(offset=offset), data[offset : offset + chunk_bytes]
            if gateway:
                calls.append(gateway.send(pod, metadata, chunk))
                while len(calls) > _CHUNKS_IN_FLIGHT:
                    if calls[0][0].wait_done(calls[0][1]):
                        del calls[0]
                    check()
            elif not self._outbox.post(index, metadata, [chunk], check):
                raise RuntimeError(f"A peer is gone: rank {destination} cannot be reached.")
        return calls

    def _send_direct(
        self, direct: DirectMessages, to: int, tag: Hashable, data: memoryview, content: str
    ) -> None:
        with self._direct_locks[to]:
            if not direct.has_sent_to(to):
                with self._send_lock:
                    self._send_chunks(ChunkMetadata(self._layout.rank, to, _LISTEN), data[:0])
            try:
                message = self._number(to, tag, data, content)
                stored = direct.send(message, data, self._timeout_check(to))
            except BaseException as error:  # Only leaving takes `data` back from Gloo.
                self.leave(BROKEN, f"The group failed earlier: {error or repr(error)}")
                raise
        if not stored:
            raise self._state.peer_gone_error(to)

    def _timeout_check(self, destination: int) -> Callable[[], None]:
        """A function that raises once the group is broken or the send has timed out."""
        deadline = time.monotonic() + self._state.timeout

        def check() -> None:
            self._state.check_usable()
            if time.monotonic() > deadline:
                raise RuntimeError(f"Timed out: rank {destination} is not accepting messages.")

        return check

    def _serve(self) -> None:
        try:
            while not self._state.broken:
                closed = self._inbox.wait()
                for metadata, data, chunk_buffer in self._inbox.drain():
                    free = chunk_buffer.free.post if chunk_buffer else None
                    with self._lock:
                        done = self._store_chunk(metadata, data, free)
                    for request in done:
                        request.finish()
                for index in closed:
                    with self._lock:
                        done = self._handle_hang_up(index)
                    for request in done:
                        request.finish()
        except Exception as error:  # such as no memory for a message
            self._stop_receiving(error)

    def _store_direct(
        self, metadata: ChunkMetadata, data: Bytes, then: Callable[[], object] | None
    ) -> None:
        """The sender waits for this thread, so a receive's callbacks must run on another."""
        try:
            with self._lock:
                for request in self._store_chunk(metadata, data, then):
                    self._to_finish.put(request)
        except Exception as error:
            self._stop_receiving(error)

    def _finish_direct(self) -> None:
        while request := self._to_finish.get():
            request.finish()

    def _store_chunk(
        self, metadata: ChunkMetadata, data: Bytes, then: Callable[[], object] | None
    ) -> list[RecvRequest]:
        """Store a chunk, call `then`, and return the receives to finish. Hold the lock."""
        if self._state.broken:
            return []
        done = self._handle_chunk(metadata, data)
        if then:
            then()
        return done

    def _stop_receiving(self, error: Exception) -> None:
        self.leave(BROKEN, f"Rank {self._layout.rank} can no longer receive: {error!r}")

    def _handle_chunk(self, metadata: ChunkMetadata, data: Bytes) -> list[RecvRequest]:
        """Store one chunk or exit notice, and return the receives that it completes or fails."""
        source = metadata.source
        if metadata.destination is None:
            return self._record_exit(*cast("tuple[Sequence[int], PeerExit]", metadata.tag))
        if source in self._state.exited:
            return []
        if self._direct and metadata.tag == _LISTEN:
            self._direct.listen(source)
            return []
        if source not in self._arriving:
            self._received[source] += 1
            self._arriving[source] = self._start_message(metadata)
        message = self._arriving[source]
        if (metadata.number, metadata.offset) != (self._received[source], message.filled):
            return self._record_exit(
                [source], PeerExit(0, "sent a message that was lost on the way")
            )
        message.buffer[message.filled : message.filled + len(data)] = data
        message.filled += len(data)
        if message.filled < metadata.total:
            return []
        del self._arriving[source]
        if request := message.request or self._take_matching_request(metadata):
            self._deliver(message, request)
            return [request]
        self._unmatched.append(message)
        return []

    def _start_message(self, metadata: ChunkMetadata) -> _Message:
        request = self._take_matching_request(metadata)
        if request and request.buffer is not None and request.fits(metadata):
            return _Message(metadata, request.buffer, request)
        return _Message(metadata, memoryview(bytearray(metadata.total)), request)

    def _take_matching_request(self, metadata: ChunkMetadata) -> RecvRequest | None:
        request = next((each for each in self._posted if each.matches(metadata)), None)
        if request:
            self._posted.remove(request)
        return request

    def _deliver(self, message: _Message, request: RecvRequest) -> None:
        metadata = message.metadata
        request.source = metadata.source
        if not request.fits(metadata):
            request.error = RuntimeError(
                f"Ranks disagree on a message: rank {metadata.source} sent {metadata.content}, "
                f"but rank {self._layout.rank} expected {request.content}."
            )
        elif request.buffer is None:
            request.buffer = message.buffer
        elif request.buffer is not message.buffer:
            request.buffer[:] = message.buffer

    def _handle_hang_up(self, index: int) -> list[RecvRequest]:
        pod_ranks = self._layout.pod_ranks
        if index < len(pod_ranks):
            return self._record_exit([pod_ranks[index]], self._resources.peer_exit(index))
        # The gateway is gone. The leader's own exit decides which collectives fail.
        remote = [rank for rank in self._layout.pod_of if rank not in pod_ranks]
        reason = f"cannot be reached without rank {pod_ranks[0]}, which led this pod"
        return self._record_exit(remote, PeerExit(sys.maxsize, reason))

    def _record_exit(self, ranks: Sequence[int], peer_exit: PeerExit) -> list[RecvRequest]:
        """Record that `ranks` have exited, and return the receives that this fails."""
        failed = []
        for rank in ranks:
            self._state.record_exit(rank, peer_exit)
            if (message := self._arriving.pop(rank, None)) and message.request:
                message.request.error = self._state.peer_gone_error(rank)
                failed.append(message.request)
        for request in self._posted:
            request.error = self._sender_gone_error(request)
        failed += [request for request in self._posted if request.error]
        self._posted = [request for request in self._posted if not request.error]
        return failed

    def _sender_gone_error(self, request: RecvRequest) -> Exception | None:
        """The error for a receive that an exit has doomed, or None if it can still complete."""
        exited = self._state.exited
        if request.source is not None:
            return self._state.peer_gone_error(request.source) if request.source in exited else None
        nobody_left = len(exited) == self._layout.world_size - 1
        for rank, peer_exit in exited.items():
            if nobody_left or not peer_exit.clean:
                return self._state.peer_gone_error(rank)
        return None
