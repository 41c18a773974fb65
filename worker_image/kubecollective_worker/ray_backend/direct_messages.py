"""Carries point-to-point messages straight between ranks of different pods, through Gloo.

Gloo sends nothing until the receiver asks for it. So a rank has a thread for each rank that has
ever sent to it, which asks for that rank's next message. It starts when the sender says, through
Ray, that a first message is coming.
"""

import pickle
from collections.abc import Callable

from .gloo_mesh import FOREVER, FRAME_BYTES, Mesh, Tag, Waiter, outlasting, start_thread
from .group_state import GroupState
from .ipc import Bytes, ChunkMetadata

#: Stores a chunk, and calls the function, if any, before a receive can learn of the chunk.
Deliver = Callable[[ChunkMetadata, Bytes, Callable[[], object] | None], None]

_INLINE_BYTES = 64 << 10  # a message up to this size goes in one frame with its metadata
_CHUNK_BYTES = 2 << 20
_ONE_BYTE = memoryview(bytearray(1))


class DirectMessages:
    """One rank's messages to and from other pods. One thread at a time may send to each rank."""

    def __init__(self, state: GroupState, mesh: Mesh, deliver: Deliver) -> None:
        self._state = state
        self._mesh = mesh
        self._deliver = deliver
        #: One for each destination, since Gloo may forget one whose destination has died.
        self._waiters: dict[int, Waiter] = {}
        self._free_buffers: list[memoryview] = []

    def has_sent_to(self, destination: int) -> bool:
        return destination in self._waiters

    def send(self, metadata: ChunkMetadata, data: memoryview, check: Callable[[], None]) -> bool:
        """Send a whole message, and return whether the destination has stored it.

        `check` is called while blocked, and may raise to give up. Gloo then still has `data`.
        """
        mesh, peer = self._mesh, metadata.destination
        assert peer is not None
        if peer not in self._waiters:
            self._waiters[peer] = mesh.new_waiter()
        inline = bytes(data) if len(data) <= _INLINE_BYTES else b""
        frame = memoryview(bytearray(pickle.dumps((tuple(metadata), inline))))
        if len(frame) > FRAME_BYTES:
            raise ValueError("The tag of this message is too long.")
        chunks = [
            data[at : at + _CHUNK_BYTES] for at in range(len(inline), len(data), _CHUNK_BYTES)
        ]
        stored = mesh.receive(peer, Tag.ACKNOWLEDGEMENT, memoryview(bytearray(1)))
        sends = [mesh.send(peer, Tag.MESSAGE, each) for each in (frame, *chunks)]
        batch = self._waiters[peer].watch([*sends, stored], self._state.timeout)
        while not batch.poll():
            check()
            if self._state.gives_up_on(peer, batch.failed_at):
                return False
        return True

    def listen(self, source: int) -> None:
        start_thread("ray-receiver", self._receive_from, source)

    def _receive_from(self, source: int) -> None:
        frame = memoryview(bytearray(FRAME_BYTES))
        while self._mesh.receive(source, Tag.MESSAGE, frame).wait(FOREVER):
            fields, inline = pickle.loads(frame)
            if not self._receive_message(ChunkMetadata(*fields), inline):
                return

    def _receive_message(self, metadata: ChunkMetadata, inline: bytes) -> bool:
        """Return whether the connection still works. The exit of a rank is reported elsewhere."""
        mesh, source, seconds = self._mesh, metadata.source, outlasting(self._state.timeout)
        acknowledgements = []

        def acknowledge() -> None:
            acknowledgements.append(mesh.send(source, Tag.ACKNOWLEDGEMENT, _ONE_BYTE))

        if len(inline) == metadata.total:
            self._deliver(metadata, inline, acknowledge)
        else:
            # Gloo fills one buffer while the other is copied. It never gets the user's memory,
            # which the user may free as soon as Ray says that the sender is gone.
            buffers = [self._take_buffer(), self._take_buffer()]
            arriving = mesh.receive(source, Tag.MESSAGE, buffers[0])
            for offset in range(0, metadata.total, _CHUNK_BYTES):
                if not arriving.wait(seconds):
                    return False
                chunk = buffers[0][: metadata.total - offset]
                buffers.reverse()
                if more := offset + _CHUNK_BYTES < metadata.total:
                    arriving = mesh.receive(source, Tag.MESSAGE, buffers[0])
                self._deliver(
                    metadata._replace(offset=offset), chunk, None if more else acknowledge
                )
            self._free_buffers += buffers
        return all(each.wait(seconds) for each in acknowledgements)

    def _take_buffer(self) -> memoryview:
        try:
            return self._free_buffers.pop()
        except IndexError:
            return memoryview(bytearray(_CHUNK_BYTES))
