"""Cuts the data of a collective into pieces, each of which is one message between two pods."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

ALL_RANKS = -1


class Part(NamedTuple):
    """Bytes that a collective moves, as one rank sees them. All ranks agree on owner and size."""

    #: The rank that sends them, or that a reduction gives them to, which may be `ALL_RANKS`.
    owner: int
    size: int
    #: What this rank contributes, and where it wants the result. They may be the same object.
    data: memoryview | None
    into: memoryview | None

    def slice(self, start: int, stop: int) -> "Part":
        data, into = (None if each is None else each[start:stop] for each in (self.data, self.into))
        size = min(stop, self.size) - start
        return Part(self.owner, size, data, data if self.into is self.data else into)


class Piece(NamedTuple):
    """A slice of one large part, or several small parts, which are packed together."""

    size: int
    parts: list[Part]

    def packed(self) -> memoryview:
        """This rank's contribution, in one block."""
        data = [part.data for part in self.parts if part.data is not None]
        return data[0] if len(data) == 1 else memoryview(bytearray().join(data))

    def place(self, buffer: memoryview) -> memoryview:
        """Where this rank should put the result: straight where it is wanted, or in `buffer`."""
        into = self.parts[0].into if len(self.parts) == 1 else None
        return buffer[: self.size] if into is None else into

    def unpacked(self, block: memoryview | None) -> Iterable[tuple[Part, memoryview | None]]:
        """Each part, with its bytes in the block if this rank has that."""
        if block is None or len(self.parts) == 1:
            return [(part, block) for part in self.parts]
        return zip(self.parts, split_buffer(block, [part.size for part in self.parts]), strict=True)


def cut(parts: Sequence[Part], limit: int) -> Iterator[Piece]:
    """Pieces of at most `limit` bytes. The parts take turns, to spread their owners' work."""
    size = 0
    packed: list[Part] = []
    for start in range(0, max(part.size for part in parts), limit):
        for each in (part.slice(start, start + limit) for part in parts if part.size > start):
            if size + each.size > limit:
                yield Piece(size, packed)
                size, packed = 0, []
            size += each.size
            packed.append(each)
    if packed:
        yield Piece(size, packed)


def split_buffer(memory: memoryview, sizes: Sequence[int]) -> list[memoryview]:
    parts = []
    for size in sizes:
        parts.append(memory[:size])
        memory = memory[size:]
    return parts


def aligned(size: float) -> int:
    """Round up to a multiple of 64 bytes, which holds whole elements of every dtype."""
    return -int(-size // 64) * 64
