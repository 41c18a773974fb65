"""Collectives among the ranks of one pod, through shared memory.

Every rank has two slots and uses them in turn. One rule makes that safe: what a rank writes before
a barrier, the others may read until the next barrier. So each chunk costs one barrier, and memory
use does not grow with the tensor.
"""

import os
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from .mail import Bytes, Premises
from .reduction import Reduction
from .roster import Roster, name_ranks
from .segment import ENTERED, HEADER_BYTES, SLOT_BYTES
from .semaphore import Semaphore

# Waking from sleep takes longer than a small collective, so a rank with a core polls first.
_SPIN_SECONDS = 200e-6
_FULL_SPIN_EVERY = 16  # waits, while polling keeps failing
_LENGTH = struct.Struct("q")
_CACHED_VIEWS = 512


class Transfer(NamedTuple):
    """Bytes that one rank of the pod offers to the others. All ranks list the same transfers."""

    source: int  # an index in the pod
    size: int
    data: Bytes | None  # read on the source only
    into: memoryview | None  # None on a rank that does not want them


class Pod:
    def __init__(self, premises: Premises, roster: Roster, busy: int) -> None:
        """`busy` counts the group's processes that share this machine's cores."""
        self.index = premises.index
        self.size = len(premises.ranks)
        self._ranks = premises.ranks
        self._roster = roster
        self._seats = seats = premises.segment.seats
        self.counters = seats[self.index].counters
        self._headers = [[seat.headers[turn] for seat in seats] for turn in range(2)]
        self._slots = [[seat.slots[turn] for seat in seats] for turn in range(2)]
        self._turn = 0
        self._rounds = [  # of a dissemination barrier
            (seats[(self.index + (1 << step)) % self.size].arrivals[step].post, arrival)
            for step, arrival in enumerate(seats[self.index].arrivals)
        ]
        self._others = [(self.index + step) % self.size for step in range(1, self.size)]
        self._spin = _SPIN_SECONDS if busy <= len(os.sched_getaffinity(0)) else 0.0
        self._misses = 0
        self._scratch = memoryview(bytearray(SLOT_BYTES))
        self._views: dict[tuple[torch.dtype, int, int], list[list[torch.Tensor]]] = {}

    def barrier(self) -> int:
        """Wait for all, and return the turn whose slots can now be read."""
        for post, arrival in self._rounds:
            post()
            if arrival.try_wait() and not self._spin_for(arrival):
                self._roster.wait(arrival.sleep, self._awaited)
        turn = self._turn
        self._turn = turn ^ 1
        return turn

    def begin(self, header: bytes, data: Bytes = b"") -> bool:
        """Show the others a header and up to a slot of data. Say whether all headers are equal."""
        turn = self._turn
        headers = self._headers[turn]
        headers[self.index][:] = header
        self._slots[turn][self.index][: len(data)] = data
        self.barrier()
        for other in self._others:  # noqa: SIM110 - a generator would cost a tenth of the call
            if headers[other].tobytes() != header:
                return False
        return True

    def headers(self) -> list[bytes]:
        """What each rank just gave to `begin`."""
        return [header.tobytes() for header in self._headers[self._turn ^ 1]]

    def fold(self, size: int, reduction: Reduction) -> memoryview:
        """Reduce the data that each rank just gave to `begin`. Valid until the next call."""
        if size:
            *slots, (scratch,) = self._typed(reduction, 0, size)
            reduction.fold(slots[self._turn ^ 1], scratch)
        return self._scratch[:size]

    def share(self, data: Bytes) -> list[Bytes]:
        """Give every rank what each rank has, whatever the sizes."""
        fits = len(data) <= SLOT_BYTES
        self.begin(_LENGTH.pack(len(data)).ljust(HEADER_BYTES), data if fits else b"")
        turn = self._turn ^ 1
        sizes = [_LENGTH.unpack_from(header)[0] for header in self._headers[turn]]
        if max(sizes) <= SLOT_BYTES:
            return [bytes(slot[:size]) for slot, size in zip(self._slots[turn], sizes, strict=True)]
        shared = [memoryview(bytearray(size)) for size in sizes]
        self.exchange([Transfer(i, len(into), data, into) for i, into in enumerate(shared)])
        return list(shared)

    def exchange(self, transfers: Sequence[Transfer]) -> None:
        """Each rank streams its transfers through its slots, and the others take what they want."""
        ends = [0] * self.size
        offered: list[tuple[int, memoryview]] = []
        wanted: list[tuple[int, int, memoryview]] = []
        for source, size, data, into in transfers:
            if source == self.index:
                assert data is not None
                offered.append((ends[source], memoryview(data)))
                if into is not None and into is not data:
                    into[:] = data
            elif into is not None:
                wanted.append((source, ends[source], into))
            ends[source] += size
        for start in range(0, max(ends) if self.size > 1 else 0, SLOT_BYTES):
            slots = self._slots[self._turn]
            for position, view in offered:
                for in_slot, in_view in _overlap(start, position, len(view)):
                    slots[self.index][in_slot] = view[in_view]
            self.barrier()
            for source, position, view in wanted:
                for in_slot, in_view in _overlap(start, position, len(view)):
                    view[in_view] = slots[source][in_slot]

    def reduce(self, data: memoryview, into: memoryview | None, reduction: Reduction) -> None:
        """Give the reduction of all ranks' `data` to those with an `into`, which may be `data`.

        Each rank reduces one share of every chunk. Its slot carries its part of the others' shares
        and, in the place of its own share, its result from the chunk before. A pair does better:
        each leaves its result on top of the other's part, which has no third reader. That halves
        the cache lines that must change cores.
        """
        if self.size == 1:
            if into is not None and into is not data:
                into[:] = data
            return
        me, share = self.index, _share(self.size)
        chunk, own, pair = share * self.size, me * share, self.size == 2
        offsets = [(other, other * share) for other in self._others]
        for start in range(0, len(data) + chunk, chunk):
            slots = self._slots[self._turn]
            for _, offset in offsets:
                part = data[start + offset : start + offset + share]
                slots[me][offset : offset + len(part)] = part
            turn = self.barrier()
            if start and into is not None:
                for other, offset in offsets:
                    part = into[start - chunk + offset : start - chunk + offset + share]
                    results = self._slots[turn ^ 1][me] if pair else slots[other]
                    part[:] = results[offset : offset + len(part)]
            if mine := data[start + own : start + own + share]:
                views = self._typed(reduction, own, len(mine))
                operands = views[turn].copy()
                operands[me] = reduction.view(mine)
                when, where = (turn, 1 - me) if pair else (turn ^ 1, me)
                reduction.fold(operands, views[when][where])
                if into is not None:
                    result = self._slots[when][where][own : own + len(mine)]
                    into[start + own : start + own + share] = result

    def reduce_scatter(
        self, parts: Sequence[memoryview], into: memoryview, reduction: Reduction
    ) -> None:
        """Give rank i the reduction of all ranks' `parts[i]`."""
        me, share = self.index, _share(self.size)
        for start in range(0, max(map(len, parts)), share):
            slot = self._slots[self._turn][me]
            for other in self._others:
                part = parts[other][start : start + share]
                slot[other * share : other * share + len(part)] = part
            turn = self.barrier()
            if mine := parts[me][start : start + share]:
                views = self._typed(reduction, me * share, len(mine))
                operands = views[turn].copy()
                operands[me] = reduction.view(mine)
                reduction.fold(operands, views[-1][0])  # not straight `into`, which may be a part
                into[start : start + share] = self._scratch[: len(mine)]

    def _spin_for(self, arrival: Semaphore) -> bool:
        """Polling that keeps failing may hold the very core that the peer needs: cut it short."""
        brief = self._misses > 1 and self._misses % _FULL_SPIN_EVERY
        arrived = arrival.spin(self._spin / 20 if brief else self._spin)
        self._misses = 0 if arrived else self._misses + 1
        return arrived

    def _typed(self, reduction: Reduction, offset: int, size: int) -> list[list[torch.Tensor]]:
        """Tensors over a range of every slot, for each turn, and then one over the scratch."""
        key = (reduction.dtype, offset, size)
        if key not in self._views:
            if len(self._views) >= _CACHED_VIEWS:
                self._views.clear()
            with torch.inference_mode(False):  # or they could be written only in that mode
                self._views[key] = [
                    *([reduction.view(s[offset : offset + size]) for s in t] for t in self._slots),
                    [reduction.view(self._scratch[:size])],
                ]
        return self._views[key]

    def _awaited(self) -> str:
        seats = zip(self._ranks, self._seats, strict=True)
        late = [rank for rank, seat in seats if seat.counters[ENTERED] < self._roster.entered]
        return f"{name_ranks(late)}, which did not enter it" if late else "the other ranks"


def _share(ranks: int) -> int:
    return SLOT_BYTES // ranks // 64 * 64


def _overlap(start: int, position: int, size: int) -> Iterator[tuple[slice, slice]]:
    """Where the chunk at `start` of a stream meets the buffer at `position`, in each of them."""
    low, high = max(start, position), min(start + SLOT_BYTES, position + size)
    if low < high:
        yield slice(low - start, high - start), slice(low - position, high - position)
