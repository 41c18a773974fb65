"""The `Channel` that sends a collective's bytes straight to ranks in other pods, through Gloo."""

import functools
import struct
from collections.abc import Sequence

from .channel import Message, Wait
from .gloo_mesh import FRAME_BYTES, Batch, Mesh, Operation, Tag
from .group_state import GroupState
from .ipc import Bytes
from .layout import Layout

_LENGTH = struct.Struct("<q")
_FIRST_BYTES = FRAME_BYTES - _LENGTH.size


class GlooChannel:
    """Gloo reads and writes the caller's memory in place, so a failed wait must close the mesh."""

    name = "Gloo"
    direct = True
    best_bytes = 4 << 20
    best_in_flight = 2

    def __init__(self, layout: Layout, state: GroupState, mesh: Mesh) -> None:
        self._layout = layout
        self._state = state
        self._mesh = mesh
        self._waiter = mesh.new_waiter()
        #: For each neighbour in the tree: where its frames arrive, and the receive for the next.
        self._frames: dict[int, memoryview] = {}
        self._expected: dict[int, Operation] = {}

    def start(self, sends: Sequence[Message], receives: Sequence[Message]) -> Wait:
        operations = [self._mesh.receive(peer, Tag.COLLECTIVE, into) for peer, into in receives]
        operations += [self._mesh.send(peer, Tag.COLLECTIVE, data) for peer, data in sends]
        return self._watch(operations)

    def exchange(self, peer: int, data: Bytes | None, receive: bool) -> Bytes:
        """A frame has the length and the start of the data, and a second message has the rest."""
        framed = memoryview(bytearray() if data is None else _framed(data))
        operations = [self._mesh.send(peer, Tag.FRAME, framed[:FRAME_BYTES])] if framed else []
        if receive:
            asked = peer in self._expected
            operations.append(self._expected.pop(peer) if asked else self._receive_frame(peer))
        self._watch(operations)()

        received = _unframed(self._frames[peer]) if receive else memoryview(b"")
        rest, missing = framed[FRAME_BYTES:], received[_FIRST_BYTES:]
        if rest or missing:
            self.start([(peer, rest)] if rest else [], [(peer, missing)] if missing else [])()
        return received

    def finish(self) -> None:
        """Ask for the next collective's frames, which saves it a trip.

        Nothing needs flushing: a send ends when the kernel has its bytes, and the peer is reading.
        """
        for peer in self._frames.keys() - self._expected.keys():
            self._expected[peer] = self._receive_frame(peer)

    def _receive_frame(self, peer: int) -> Operation:
        if peer not in self._frames:
            self._frames[peer] = memoryview(bytearray(FRAME_BYTES))
        return self._mesh.receive(peer, Tag.FRAME, self._frames[peer])

    def _watch(self, operations: Sequence[Operation]) -> Wait:
        if not operations:
            return lambda: None
        return functools.partial(self._wait, self._waiter.watch(operations, self._state.timeout))

    def _wait(self, batch: Batch) -> None:
        def attempt() -> bool:
            if batch.failed_at and self._state.gives_up_on(batch.peer, batch.failed_at):
                self._state.check_collective()  # which names the first rank to exit
                raise self._state.blame(batch.peer)
            return batch.poll()

        self._state.wait(attempt, lambda: self._layout.name_pod_of(batch.peer))


def _framed(data: Bytes) -> bytearray:
    return bytearray().join((_LENGTH.pack(len(data)), data))


def _unframed(frame: memoryview) -> memoryview:
    """The data of a frame, with room at its end for what did not fit."""
    (length,), start = _LENGTH.unpack_from(frame), frame[_LENGTH.size :]
    if length <= _FIRST_BYTES:
        return start[:length]
    whole = memoryview(bytearray(length))
    whole[:_FIRST_BYTES] = start
    return whole
