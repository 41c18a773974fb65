"""The layout and allocation of the shared memory segment of one pod.

The file never has a name: it is passed as a descriptor, so the kernel frees it when the last
process closes it, however that process ends.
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
CAUSE_BYTES = 128
SLOT_BYTES = 512 << 10  # both slots of a rank fit in a core's second-level cache
RELAY_CHUNK_BYTES = 1 << 20
_RANK_CHUNK_BYTES = 128 << 10

# Indexes into `RankRegion.counters`. Peers rely on them only after the rank's inbox has closed.
ENTERED, COMPLETED, STATE = range(3)
CORE = 3  # the core on which the rank entered its latest barrier, which is only a hint
# The values of the STATE counter.
PRESENT, DESTROYED, BROKEN = range(3)


class ChunkBuffer(NamedTuple):
    """Holds one chunk of a message until the receiver posts `free`."""

    free: Semaphore
    data: memoryview


@dataclass(frozen=True)
class RankRegion:
    """One rank's part of the segment. Only that rank writes to it, except for the semaphores."""

    counters: memoryview
    cause: memoryview  # `PeerExit.cause`, padded with zeros
    arrivals: list[Semaphore]  # one for each round of the barrier
    headers: list[memoryview]  # two, like the slots, used alternately
    slots: list[memoryview]


class Segment:
    """A mapping of the segment: a region for each rank, then the outboxes of ranks and relay."""

    def __init__(self, descriptor: int, ranks: int, multi_pod: bool) -> None:
        memory = mmap.mmap(descriptor, size(ranks, multi_pod))
        memory.madvise(mmap.MADV_DONTDUMP)
        self._rest = memoryview(memory)
        self.regions = [self._region(_barrier_rounds(ranks)) for _ in range(ranks)]
        self.outboxes = [
            [ChunkBuffer(self._semaphore(), self._take(count)) for count in buffer_sizes]
            for buffer_sizes in _outbox_sizes(ranks, multi_pod)
        ]

    def _region(self, rounds: int) -> RankRegion:
        return RankRegion(
            counters=self._take(semaphore.SIZE).cast("q"),
            cause=self._take(CAUSE_BYTES),
            arrivals=[self._semaphore() for _ in range(rounds)],
            headers=[self._take(HEADER_BYTES) for _ in range(2)],
            slots=[self._take(SLOT_BYTES) for _ in range(2)],
        )

    def _semaphore(self) -> Semaphore:
        return Semaphore(self._take(semaphore.SIZE))

    def _take(self, count: int) -> memoryview:
        taken, self._rest = self._rest[:count], self._rest[count:]
        return taken


def size(ranks: int, multi_pod: bool) -> int:
    region_bytes = semaphore.SIZE * (1 + _barrier_rounds(ranks)) + CAUSE_BYTES
    region_bytes += 2 * (HEADER_BYTES + SLOT_BYTES)
    buffer_sizes = [count for outbox in _outbox_sizes(ranks, multi_pod) for count in outbox]
    return ranks * region_bytes + sum(buffer_sizes) + len(buffer_sizes) * semaphore.SIZE


def allocate(ranks: int, multi_pod: bool) -> int:
    """Create and initialize a segment, and return its file descriptor."""
    needed = size(ranks, multi_pod)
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
    segment = Segment(descriptor, ranks, multi_pod)
    for region in segment.regions:
        for arrival in region.arrivals:
            arrival.initialize(0)
    for outbox in segment.outboxes:
        for chunk_buffer in outbox:
            chunk_buffer.free.initialize(1)
    return descriptor


def _barrier_rounds(ranks: int) -> int:
    return (ranks - 1).bit_length()


def _outbox_sizes(ranks: int, multi_pod: bool) -> list[list[int]]:
    return [[_RANK_CHUNK_BYTES] * 2] * ranks + [[RELAY_CHUNK_BYTES] * 3] * multi_pod
