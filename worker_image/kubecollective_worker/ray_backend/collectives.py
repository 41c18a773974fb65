"""Each collective, over raw memory: an agreement, then steps inside pods and between them.

Between pods, small data rides with the agreement, so that it costs one trip through Ray.
"""

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import agreement
from .layout import Layout
from .leaders import Leaders
from .mail import Bytes
from .pod import Pod, Transfer
from .reduction import Reduction
from .roster import Roster

SMALL_BYTES = 256 << 10
_NOTHING = memoryview(bytearray())


class _Tally(NamedTuple):
    """What some pods have said so far."""

    calls: dict[bytes, list[int]]
    notes: dict[int, Bytes]
    reduced: bytearray


class Collectives:
    """Not thread-safe. `call` is the header that says what the caller asked for."""

    def __init__(self, layout: Layout, roster: Roster, pod: Pod, leaders: Leaders | None) -> None:
        self._layout = layout
        self._roster = roster
        self._pod = pod
        self._leaders = leaders
        # Up to here every rank reduces everything, in one barrier. It reads more as ranks grow.
        self._small = SMALL_BYTES if layout.relayed else 2 * SMALL_BYTES // max(2, pod.size)

    def barrier(self, call: bytes) -> None:
        self._agree(call)

    def share(self, call: bytes, note: Any) -> list[Any]:
        """Give every rank each rank's picklable note."""
        return [pickle.loads(each) for each in self._agree(call, pickle.dumps(note))]

    def reduce(self, call: bytes, data: memoryview, wanted: bool, reduction: Reduction) -> None:
        """Replace `data` with the reduction, on the ranks where it is `wanted`."""
        pod, size = self._pod, len(data)
        if size <= self._small:
            result = self._reduce_small(call, data, reduction)
            if wanted:
                data[:] = result
        elif not self._layout.relayed:
            self._agree(call)
            pod.reduce(data, data if wanted else None, reduction)
        else:
            self._agree(call)
            into = data if wanted else None
            total = (into or _allocate(size)) if self._leaders else None
            pod.reduce(data, total, reduction)
            if self._leaders and total:
                self._leaders.all_reduce(total, reduction)
            pod.exchange([Transfer(0, size, total, into)])
        if wanted:
            reduction.finish(data, self._layout.world_size)

    def reduce_scatter(
        self, call: bytes, parts: Sequence[memoryview], into: memoryview, reduction: Reduction
    ) -> None:
        layout, pod, sizes = self._layout, self._pod, [len(part) for part in parts]
        if not layout.relayed:
            self._agree(call)
            pod.reduce_scatter(parts, into, reduction)
        elif sum(sizes) <= SMALL_BYTES:
            result = self._reduce_small(call, memoryview(b"".join(parts)), reduction)
            into[:] = cut(memoryview(result), sizes)[layout.rank]
        else:
            self._agree(call)
            segments, totals = self._by_pod(sizes)
            for rank, part in enumerate(parts):
                pod.reduce(part, totals.get(rank), reduction)
            if self._leaders:
                self._leaders.reduce_scatter(segments, reduction)
            pod.exchange(
                [
                    Transfer(
                        0, sizes[rank], totals.get(rank), into if rank == layout.rank else None
                    )
                    for rank in layout.neighbours
                ]
            )
        reduction.finish(into, layout.world_size)

    def broadcast(self, call: bytes, data: memoryview, root: int) -> None:
        layout = self._layout
        if layout.relayed and len(data) <= SMALL_BYTES:
            data[:] = self._agree(call, data if layout.rank == root else b"")[root]
            return
        self._agree(call)
        home = layout.pod_of[root]
        if layout.pod == home:
            self._pod.exchange([Transfer(layout.neighbours.index(root), len(data), data, data)])
        if self._leaders:
            self._leaders.broadcast(data, home)
        if layout.pod != home:
            self._pod.exchange([Transfer(0, len(data), data, data)])

    def all_gather(self, call: bytes, data: memoryview, into: Sequence[memoryview]) -> None:
        layout, sizes = self._layout, [len(each) for each in into]
        if layout.relayed and sum(sizes) <= SMALL_BYTES:
            for each, note in zip(into, self._agree(call, data), strict=True):
                each[:] = note
            return
        self._agree(call)
        self._pod.exchange(
            [Transfer(i, sizes[rank], data, into[rank]) for i, rank in enumerate(layout.neighbours)]
        )
        if layout.relayed:
            segments, staged = self._by_pod(sizes)
            if self._leaders:
                for rank in layout.neighbours:
                    staged[rank][:] = into[rank]
                self._leaders.all_gather(segments)
            remote = [rank for rank, pod in layout.pod_of.items() if pod != layout.pod]
            self._pod.exchange([Transfer(0, sizes[r], staged.get(r), into[r]) for r in remote])

    def all_to_all(
        self, call: bytes, sends: Sequence[memoryview], receives: Sequence[memoryview]
    ) -> None:
        """Also gather and scatter, which leave most of the buffers empty."""
        layout, me = self._layout, self._layout.rank
        sizes = self.share(call, ([len(s) for s in sends], [len(r) for r in receives]))
        agreement.check_sizes(self._roster.entered, sizes)

        # Each rank starts with the rank after it, so that all have something to read at once.
        here = layout.neighbours
        receives[me][:] = sends[me]
        self._pod.exchange(
            [
                Transfer(i, sizes[a][0][b], sends[b], receives[a] if b == me else None)
                for i, a in enumerate(here)
                for b in here[i + 1 :] + here[:i]
            ]
        )
        if not layout.relayed:
            return

        others = [(pod, ranks) for pod, ranks in enumerate(layout.pods) if pod != layout.pod]
        leaving = {pod: [(a, b) for a in here for b in ranks] for pod, ranks in others}
        coming = {pod: [(a, b) for a in ranks for b in here] for pod, ranks in others}
        size = {(a, b): sizes[a][0][b] for p, _ in others for a, b in leaving[p] + coming[p]}
        outgoing, out = self._stage(leaving, size)
        incoming, arrived = self._stage(coming, size)
        self._pod.exchange(
            [
                Transfer(here.index(a), size[a, b], sends[b], out.get((a, b)))
                for pairs in leaving.values()
                for a, b in pairs
            ]
        )
        if self._leaders:
            self._leaders.swap(outgoing, incoming)
        self._pod.exchange(
            [
                Transfer(0, size[a, b], arrived.get((a, b)), receives[a] if b == me else None)
                for pairs in coming.values()
                for a, b in pairs
            ]
        )

    def settle(self) -> None:
        if self._leaders:
            self._leaders.settle()

    def _agree(self, call: bytes, note: Bytes | None = None) -> Sequence[Bytes]:
        """Raise unless every rank made this call. With a note, return each rank's."""
        layout, pod = self._layout, self._pod
        calls = self._calls(call, pod.begin(call))
        notes = pod.share(note) if note is not None and len(calls) == 1 else []
        if not layout.relayed:
            self._check(calls)
            return notes
        by_rank: dict[int, Bytes] = {
            rank: bytes(each) for rank, each in zip(layout.neighbours, notes, strict=False)
        }
        tally = self._confer(_Tally(calls, by_rank, bytearray()), None)
        return [tally.notes[rank] for rank in sorted(tally.notes)]

    def _reduce_small(self, call: bytes, data: memoryview, reduction: Reduction) -> Bytes:
        agreed = self._pod.begin(call, data)
        if agreed and not self._layout.relayed:
            return self._pod.fold(len(data), reduction)
        calls = self._calls(call, agreed)
        if not self._layout.relayed:
            self._check(calls)
        reduced = self._pod.fold(len(data), reduction) if agreed and self._leaders else _NOTHING
        return self._confer(_Tally(calls, {}, bytearray(reduced)), reduction).reduced

    def _calls(self, call: bytes, agreed: bool) -> dict[bytes, list[int]]:
        if agreed:
            return {call.rstrip(): self._layout.neighbours}
        return agreement.callers(self._layout.neighbours, self._pod.headers())

    def _confer(self, tally: _Tally, reduction: Reduction | None) -> _Tally:
        """The leaders merge their pods' tallies, and each tells its own pod the outcome."""

        def merge(left: _Tally, right: _Tally) -> _Tally:
            calls = {
                c: left.calls.get(c, []) + right.calls.get(c, []) for c in left.calls | right.calls
            }
            if len(calls) == 1 and reduction and left.reduced:
                out = reduction.view(memoryview(left.reduced))
                reduction.fold([out, reduction.view(memoryview(right.reduced))], out)
            return _Tally(calls, left.notes | right.notes, left.reduced)

        if self._leaders:
            tally = self._leaders.merge(tally, merge)
            if self._pod.size > 1:
                self._pod.share(pickle.dumps(tally))
        else:
            tally = pickle.loads(self._pod.share(b"")[0])
        self._check(tally.calls)
        return tally

    def _check(self, calls: dict[bytes, list[int]]) -> None:
        if len(calls) > 1:
            raise agreement.disagreement(f"collective {self._roster.entered}", calls)

    def _by_pod(self, sizes: Sequence[int]) -> tuple[list[memoryview], dict[int, memoryview]]:
        """On a leader, room for a part from each rank: by pod, and by rank."""
        segments, parts = self._stage(dict(enumerate(self._layout.pods)), sizes)
        return list(segments.values()), parts

    def _stage(
        self, keys: dict[int, list[Any]], sizes: Any
    ) -> tuple[dict[int, memoryview], dict[Any, memoryview]]:
        """On a leader, one buffer for each pod, cut into a part of `sizes[key]` for each key."""
        if not self._leaders:
            return {}, {}
        flat = [key for each in keys.values() for key in each]
        memory = _allocate(sum(sizes[key] for key in flat))
        segments = cut(memory, [sum(sizes[key] for key in each) for each in keys.values()])
        parts = cut(memory, [sizes[key] for key in flat])
        return dict(zip(keys, segments, strict=True)), dict(zip(flat, parts, strict=True))


def _allocate(size: int) -> memoryview:
    return memoryview(bytearray(size))


def cut(memory: memoryview, sizes: Sequence[int]) -> list[memoryview]:
    parts = []
    for size in sizes:
        parts.append(memory[:size])
        memory = memory[size:]
    return parts
