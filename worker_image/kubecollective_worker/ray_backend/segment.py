"""The memory that the ranks of one pod share, and where everything lies in it.

The file never has a name: it travels as a descriptor, so the kernel frees it when the last
process lets go, however that process ends.
"""

import mmap
import os
import tempfile
from dataclasses import dataclass
from typing import NamedTuple

from . import semaphore
from .semaphore import Semaphore

DIRECTORY = "/dev/shm"
HEADER_BYTES = 256
SLOT_BYTES = 512 << 10  # both slots of a rank fit in a core's second-level cache
RELAY_CELL_BYTES = 1 << 20
_RANK_CELL_BYTES = 128 << 10

# Indexes into `Seat.counters`. Peers rely on them only after the rank's inbox has closed.
ENTERED, COMPLETED, STATE = range(3)
PRESENT, DESTROYED, BROKEN = range(3)


class Cell(NamedTuple):
    """Holds one chunk of a message until the receiver posts `free`."""

    free: Semaphore
    data: memoryview


@dataclass(frozen=True)
class Seat:
    """One rank's part. Only that rank writes to it, semaphores apart."""

    counters: memoryview
    arrivals: list[Semaphore]  # one for each round of the barrier
    headers: list[memoryview]  # two, like the slots, used in turn
    slots: list[memoryview]


class Segment:
    def __init__(self, descriptor: int, ranks: int, relayed: bool) -> None:
        memory = mmap.mmap(descriptor, size(ranks, relayed))
        memory.madvise(mmap.MADV_DONTDUMP)
        self._rest = memoryview(memory)
        self.seats = [self._seat(_rounds(ranks)) for _ in range(ranks)]
        self.outboxes = [
            [Cell(self._semaphore(), self._take(cell)) for cell in cells]
            for cells in _outbox_sizes(ranks, relayed)
        ]

    def _seat(self, rounds: int) -> Seat:
        return Seat(
            counters=self._take(semaphore.SIZE).cast("q"),
            arrivals=[self._semaphore() for _ in range(rounds)],
            headers=[self._take(HEADER_BYTES) for _ in range(2)],
            slots=[self._take(SLOT_BYTES) for _ in range(2)],
        )

    def _semaphore(self) -> Semaphore:
        return Semaphore(self._take(semaphore.SIZE))

    def _take(self, count: int) -> memoryview:
        taken, self._rest = self._rest[:count], self._rest[count:]
        return taken


def size(ranks: int, relayed: bool) -> int:
    seat = semaphore.SIZE * (1 + _rounds(ranks)) + 2 * (HEADER_BYTES + SLOT_BYTES)
    cells = [cell for outbox in _outbox_sizes(ranks, relayed) for cell in outbox]
    return ranks * seat + sum(cells) + len(cells) * semaphore.SIZE


def allocate(ranks: int, relayed: bool) -> int:
    """Make a segment ready for use, and return its descriptor."""
    needed = size(ranks, relayed)
    try:
        with tempfile.TemporaryFile(dir=DIRECTORY) as file:
            # Claim every page now. Touching one that tmpfs cannot supply would be a bus error.
            os.posix_fallocate(file.fileno(), 0, needed)
            descriptor = os.dup(file.fileno())
    except OSError as error:
        raise RuntimeError(
            f"cannot take {needed / 2**20:.1f} MiB from {DIRECTORY} ({error.strerror}). "
            f"Free some of it, or mount a larger {DIRECTORY}"
        ) from error
    segment = Segment(descriptor, ranks, relayed)
    for seat in segment.seats:
        for arrival in seat.arrivals:
            arrival.initialize(0)
    for outbox in segment.outboxes:
        for cell in outbox:
            cell.free.initialize(1)
    return descriptor


def _rounds(ranks: int) -> int:
    return (ranks - 1).bit_length()


def _outbox_sizes(ranks: int, relayed: bool) -> list[list[int]]:
    return [[_RANK_CELL_BYTES] * 2] * ranks + [[RELAY_CELL_BYTES] * 3] * relayed
