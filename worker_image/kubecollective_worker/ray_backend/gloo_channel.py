"""The `Channel` that sends a collective's bytes straight to ranks in other pods, through Gloo."""

import functools
import struct
from collections.abc import Sequence

from .channel import Message, Wait
from .gloo_mesh import FRAME_BYTES, Batch, Mesh, Tag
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
        self._frame = memoryview(bytearray(FRAME_BYTES))

    def start(self, sends: Sequence[Message], receives: Sequence[Message]) -> Wait:
        operations = [self._mesh.receive(peer, Tag.COLLECTIVE, into) for peer, into in receives]
        operations += [self._mesh.send(peer, Tag.COLLECTIVE, data) for peer, data in sends]
        if not operations:
            return lambda: None
        return functools.partial(self._wait, self._waiter.watch(operations, self._state.timeout))

    def exchange(self, peer: int, data: Bytes | None, receive: bool) -> Bytes:
        """The first message has the length and the start of the data, and a second one the rest."""
        framed = memoryview(bytearray() if data is None else _framed(data))
        first, rest = framed[:FRAME_BYTES], framed[FRAME_BYTES:]
        self.start([(peer, first)] if first else [], [(peer, self._frame)] if receive else [])()

        (length,) = _LENGTH.unpack_from(self._frame) if receive else (0,)
        received = self._frame[_LENGTH.size :][:length]
        if length > _FIRST_BYTES:
            start, received = received, memoryview(bytearray(length))
            received[:_FIRST_BYTES] = start
        missing = received[_FIRST_BYTES:]
        self.start([(peer, rest)] if rest else [], [(peer, missing)] if missing else [])()
        return received

    def flush(self) -> None:
        """Nothing to do: a send ends when the kernel has its bytes, and the peer is reading."""

    def _wait(self, batch: Batch) -> None:
        def attempt() -> bool:
            if batch.failed_at and self._state.gives_up_on(batch.peer, batch.failed_at):
                self._state.check_collective()  # which names the first rank to exit
                raise self._state.blame(batch.peer)
            return batch.poll()

        self._state.wait(attempt, lambda: self._layout.name_pod_of(batch.peer))


def _framed(data: Bytes) -> bytearray:
    return bytearray().join((_LENGTH.pack(len(data)), data))
