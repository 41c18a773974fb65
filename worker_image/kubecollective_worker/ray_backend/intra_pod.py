"""Collectives among the ranks of one pod, through shared memory.

Every rank has two slots and alternates between them (double buffering); `parity` says which is
current. One rule makes that safe: what a rank writes before a barrier, the others may read until
the next barrier. So each chunk costs one barrier, and memory use does not grow with the tensor.
"""

import os
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from kubecollective_worker.contracts.ranks import name_ranks

from .group_state import GroupState
from .ipc import Bytes, SharedResources
from .reduction import Reduction
from .segment import CORE, ENTERED, HEADER_BYTES, SLOT_BYTES
from .semaphore import Semaphore, current_core

# Waking from sleep takes longer than a small collective, so a rank with its own core spins first.
_SPIN_SECONDS = 200e-6
_FULL_SPIN_EVERY = 16  # while spinning keeps failing, only every 16th wait spins in full
_LENGTH = struct.Struct("q")
_CACHED_VIEWS = 512


class Transfer(NamedTuple):
    """Bytes that one rank of the pod offers to the others. All ranks list the same transfers."""

    source: int  # an index in the pod
    size: int
    data: Bytes | None  # read on the source only
    into: memoryview | None  # None on a rank that does not want them


class IntraPodCollectives:
    """The steps of a collective inside a pod. All ranks of the pod must make the same calls."""

    def __init__(self, resources: SharedResources, state: GroupState, process_count: int) -> None:
        """`process_count` is how many of the group's processes share this machine's cores."""
        self.index = resources.index
        self.size = len(resources.ranks)
        self._ranks = resources.ranks
        self._state = state
        self._regions = regions = resources.segment.regions
        self.counters = regions[self.index].counters
        self._headers = [[region.headers[parity] for region in regions] for parity in range(2)]
        self._slots = [[region.slots[parity] for region in regions] for parity in range(2)]
        self._parity = 0
        self._rounds = [  # of a dissemination barrier
            (
                regions[(self.index + (1 << step)) % self.size].arrivals[step].post,
                arrival,
                regions[(self.index - (1 << step)) % self.size].counters,
            )
            for step, arrival in enumerate(regions[self.index].arrivals)
        ]
        self._others = [(self.index + step) % self.size for step in range(1, self.size)]
        self._spin = _SPIN_SECONDS if process_count <= len(os.sched_getaffinity(0)) else 0.0
        self._failed_spins = 0
        self._scratch = memoryview(bytearray(SLOT_BYTES))
        self._views: dict[tuple[torch.dtype, int, int], list[list[torch.Tensor]]] = {}

    def barrier(self) -> int:
        """Wait for all ranks of the pod, and return the parity of the slots that are readable."""
        self.counters[CORE] = current_core()
        for post, arrival, sender in self._rounds:
            post()
            if arrival.try_wait() and not self._spin_for(arrival, sender):
                self._state.wait(arrival.sleep, self._describe_awaited)
        parity = self._parity
        self._parity = parity ^ 1
        return parity

    def publish(self, header: bytes, data: Bytes = b"") -> bool:
        """Publish a header and up to a slot of data. Return whether all ranks' headers match."""
        parity = self._parity
        headers = self._headers[parity]
        headers[self.index][:] = header
        self._slots[parity][self.index][: len(data)] = data
        self.barrier()
        for other in self._others:  # noqa: SIM110 - a generator would cost a tenth of the call
            if headers[other].tobytes() != header:
                return False
        return True

    def headers(self) -> list[bytes]:
        """The header that each rank just published."""
        return [header.tobytes() for header in self._headers[self._parity ^ 1]]

    def reduce_published(self, size: int, reduction: Reduction) -> memoryview:
        """Reduce the data that each rank just published. The result lasts until the next call."""
        if size:
            *slots, (scratch,) = self._tensor_views(reduction, 0, size)
            reduction.fold(slots[self._parity ^ 1], scratch)
        return self._scratch[:size]

    def all_gather_bytes(self, data: Bytes) -> list[Bytes]:
        """Return every rank's `data`. The sizes may differ."""
        fits = len(data) <= SLOT_BYTES
        self.publish(_LENGTH.pack(len(data)).ljust(HEADER_BYTES), data if fits else b"")
        parity = self._parity ^ 1
        sizes = [_LENGTH.unpack_from(header)[0] for header in self._headers[parity]]
        if max(sizes) <= SLOT_BYTES:
            return [
                bytes(slot[:size]) for slot, size in zip(self._slots[parity], sizes, strict=True)
            ]
        shared = [memoryview(bytearray(size)) for size in sizes]
        self.exchange([Transfer(i, len(into), data, into) for i, into in enumerate(shared)])
        return list(shared)

    def exchange(self, transfers: Sequence[Transfer]) -> None:
        """Run `transfers`: each source streams through its slots, and the receivers copy out."""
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
            slots = self._slots[self._parity]
            for position, view in offered:
                for in_slot, in_view in _overlap(start, position, len(view)):
                    slots[self.index][in_slot] = view[in_view]
            self.barrier()
            for source, position, view in wanted:
                for in_slot, in_view in _overlap(start, position, len(view)):
                    view[in_view] = slots[source][in_slot]

    def reduce(self, data: memoryview, wanted: bool, reduction: Reduction) -> None:
        """Replace `data` with the reduction of all ranks' `data`, where that is `wanted`.

        Each rank reduces one share of every chunk. Its slot carries its part of the others' shares
        and, in the place of its own share, its result from the chunk before. With two ranks, each
        instead writes its result over the other's part, which has no third reader. That halves the
        cache lines that must move between cores.
        """
        if self.size == 1:
            return
        me, share = self.index, _share_bytes(self.size)
        chunk, own, pair = share * self.size, me * share, self.size == 2
        offsets = [(other, other * share) for other in self._others]
        for start in range(0, len(data) + chunk, chunk):
            slots = self._slots[self._parity]
            for _, offset in offsets:
                part = data[start + offset : start + offset + share]
                slots[me][offset : offset + len(part)] = part
            parity = self.barrier()
            if start and wanted:
                for other, offset in offsets:
                    part = data[start - chunk + offset : start - chunk + offset + share]
                    results = self._slots[parity ^ 1][me] if pair else slots[other]
                    part[:] = results[offset : offset + len(part)]
            if mine := data[start + own : start + own + share]:
                views = self._tensor_views(reduction, own, len(mine))
                operands = views[parity].copy()
                operands[me] = reduction.view(mine)
                result_parity, result_index = (parity, 1 - me) if pair else (parity ^ 1, me)
                if wanted:
                    reduction.fold(operands, operands[me], scratch=views[-1][0])
                    self._slots[result_parity][result_index][own : own + len(mine)] = mine
                else:
                    reduction.fold(operands, views[result_parity][result_index])

    def reduce_scatter(
        self,
        parts: Sequence[memoryview],
        into: memoryview | None,
        reduction: Reduction,
        partial: memoryview | None = None,
    ) -> None:
        """Give rank i the reduction of its `partial` result, if any, and all ranks' `parts[i]`.

        There may be fewer parts than ranks. `into` may be the rank's own part, or `partial`.
        """
        me = self.index
        own = parts[me] if me < len(parts) else memoryview(b"")
        if self.size == 1:
            if own and into is not None:
                operands = [reduction.view(each) for each in (partial, own) if each]
                reduction.fold(operands, reduction.view(into))
            return
        share = _share_bytes(len(parts))
        others = [(parts[other], other * share) for other in self._others if other < len(parts)]
        for start in range(0, max(map(len, parts)), share):
            slot, stop = self._slots[self._parity][me], start + share
            for whole, offset in others:
                part = whole[start:stop]
                slot[offset : offset + len(part)] = part
            parity = self.barrier()
            if into is not None and (mine := own[start:stop]):
                views = self._tensor_views(reduction, me * share, len(mine))
                operands = views[parity].copy()
                operands[me] = reduction.view(mine)
                if partial:
                    operands.insert(0, reduction.view(partial[start:stop]))
                reduction.fold(operands, reduction.view(into[start:stop]), scratch=views[-1][0])

    def _spin_for(self, arrival: Semaphore, sender: memoryview) -> bool:
        """Spin on `arrival`, unless that would keep the rank with these counters from running."""
        if sender[CORE] == self.counters[CORE]:
            return False
        # Repeated failures mean that some other process needs a core, so spin only briefly.
        brief = self._failed_spins > 1 and self._failed_spins % _FULL_SPIN_EVERY
        arrived = arrival.spin(self._spin / 20 if brief else self._spin)
        self._failed_spins = 0 if arrived else self._failed_spins + 1
        return arrived

    def _tensor_views(
        self, reduction: Reduction, offset: int, size: int
    ) -> list[list[torch.Tensor]]:
        """Tensors over a byte range of every slot, by parity, and last one over the scratch."""
        key = (reduction.dtype, offset, size)
        if key not in self._views:
            if len(self._views) >= _CACHED_VIEWS:
                self._views.clear()
            with torch.inference_mode(False):  # or they would be writable only in inference mode
                self._views[key] = [
                    *([reduction.view(s[offset : offset + size]) for s in t] for t in self._slots),
                    [reduction.view(self._scratch[:size])],
                ]
        return self._views[key]

    def _describe_awaited(self) -> str:
        regions = zip(self._ranks, self._regions, strict=True)
        late = [rank for rank, region in regions if region.counters[ENTERED] < self._state.entered]
        return f"{name_ranks(late)}, which did not enter it" if late else "the other ranks"


def _share_bytes(ranks: int) -> int:
    return SLOT_BYTES // ranks // 64 * 64


def _overlap(start: int, position: int, size: int) -> Iterator[tuple[slice, slice]]:
    """Where the stream's chunk at `start` overlaps the buffer at `position`, as a slice of each."""
    low, high = max(start, position), min(start + SLOT_BYTES, position + size)
    if low < high:
        yield slice(low - start, high - start), slice(low - position, high - position)
