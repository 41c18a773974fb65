"""The collective algorithms on raw memory: check agreement, then move data in and between pods.

Between pods, small data is sent along with the agreement check, so it costs one trip through Ray.
"""

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import agreement
from .group_state import GroupState
from .inter_pod import InterPodCollectives
from .intra_pod import IntraPodCollectives, Transfer
from .ipc import Bytes
from .layout import Layout
from .reduction import Reduction

SMALL_BYTES = 256 << 10
_EMPTY = memoryview(bytearray())


class _Contribution(NamedTuple):
    """The headers and small data of one or more pods, which the leaders merge up a tree."""

    calls: dict[bytes, list[int]]  # the ranks that gave each header
    payloads: dict[int, Bytes]  # by rank
    reduced: bytearray  # the partial result of a small reduction


class Collectives:
    """One rank's collectives. Not thread-safe. `call` is the header from `agreement.header`."""

    def __init__(
        self,
        layout: Layout,
        state: GroupState,
        intra_pod: IntraPodCollectives,
        inter_pod: InterPodCollectives | None,
    ) -> None:
        self._layout = layout
        self._state = state
        self._intra_pod = intra_pod
        self._inter_pod = inter_pod  # None except on the leaders of a group with several pods
        # Up to this size every rank reduces all the data itself, which needs only one barrier.
        # Each rank then reads every other's data, so in one pod the limit falls as ranks grow.
        self._small_bytes = (
            SMALL_BYTES if layout.multi_pod else 2 * SMALL_BYTES // max(2, intra_pod.size)
        )

    def barrier(self, call: bytes) -> None:
        self._agree(call)

    def all_gather_object(self, call: bytes, payload: Any) -> list[Any]:
        """Return every rank's picklable `payload`, in rank order."""
        return [pickle.loads(each) for each in self._agree(call, pickle.dumps(payload))]

    def reduce(self, call: bytes, data: memoryview, wanted: bool, reduction: Reduction) -> None:
        """Replace `data` with the reduction, on the ranks where it is `wanted`."""
        intra_pod, size = self._intra_pod, len(data)
        if size <= self._small_bytes:
            result = self._reduce_small(call, data, reduction)
            if wanted:
                data[:] = result
        elif not self._layout.multi_pod:
            self._agree(call)
            intra_pod.reduce(data, data if wanted else None, reduction)
        else:
            self._agree(call)
            into = data if wanted else None
            total = (into or _allocate(size)) if self._inter_pod else None
            intra_pod.reduce(data, total, reduction)
            if self._inter_pod and total:
                self._inter_pod.all_reduce(total, reduction)
            intra_pod.exchange([Transfer(0, size, total, into)])
        if wanted:
            reduction.finish(data, self._layout.world_size)

    def reduce_scatter(
        self, call: bytes, parts: Sequence[memoryview], into: memoryview, reduction: Reduction
    ) -> None:
        layout, intra_pod, sizes = self._layout, self._intra_pod, [len(part) for part in parts]
        if not layout.multi_pod:
            self._agree(call)
            intra_pod.reduce_scatter(parts, into, reduction)
        elif sum(sizes) <= SMALL_BYTES:
            result = self._reduce_small(call, memoryview(b"".join(parts)), reduction)
            into[:] = split_buffer(memoryview(result), sizes)[layout.rank]
        else:
            self._agree(call)
            segments, totals = self._allocate_by_rank(sizes)
            for rank, part in enumerate(parts):
                intra_pod.reduce(part, totals.get(rank), reduction)
            if self._inter_pod:
                self._inter_pod.reduce_scatter(segments, reduction)
            intra_pod.exchange(
                [
                    Transfer(
                        0, sizes[rank], totals.get(rank), into if rank == layout.rank else None
                    )
                    for rank in layout.pod_ranks
                ]
            )
        reduction.finish(into, layout.world_size)

    def broadcast(self, call: bytes, data: memoryview, root: int) -> None:
        layout = self._layout
        if layout.multi_pod and len(data) <= SMALL_BYTES:
            data[:] = self._agree(call, data if layout.rank == root else b"")[root]
            return
        self._agree(call)
        root_pod = layout.pod_of[root]
        if layout.pod == root_pod:
            self._intra_pod.exchange(
                [Transfer(layout.pod_ranks.index(root), len(data), data, data)]
            )
        if self._inter_pod:
            self._inter_pod.broadcast(data, root_pod)
        if layout.pod != root_pod:
            self._intra_pod.exchange([Transfer(0, len(data), data, data)])

    def all_gather(self, call: bytes, data: memoryview, into: Sequence[memoryview]) -> None:
        layout, sizes = self._layout, [len(each) for each in into]
        if layout.multi_pod and sum(sizes) <= SMALL_BYTES:
            for each, payload in zip(into, self._agree(call, data), strict=True):
                each[:] = payload
            return
        self._agree(call)
        self._intra_pod.exchange(
            [Transfer(i, sizes[rank], data, into[rank]) for i, rank in enumerate(layout.pod_ranks)]
        )
        if layout.multi_pod:
            segments, staged = self._allocate_by_rank(sizes)
            if self._inter_pod:
                for rank in layout.pod_ranks:
                    staged[rank][:] = into[rank]
                self._inter_pod.all_gather(segments)
            remote = [rank for rank, pod in layout.pod_of.items() if pod != layout.pod]
            self._intra_pod.exchange(
                [Transfer(0, sizes[r], staged.get(r), into[r]) for r in remote]
            )

    def all_to_all(
        self, call: bytes, sends: Sequence[memoryview], receives: Sequence[memoryview]
    ) -> None:
        """Send `sends[i]` to rank i, and fill `receives[i]` from it.

        This also implements gather and scatter, which leave most of the buffers empty.
        """
        layout, me = self._layout, self._layout.rank
        sizes = self.all_gather_object(call, ([len(s) for s in sends], [len(r) for r in receives]))
        agreement.check_sizes(self._state.entered, sizes)

        # Each rank starts with the rank after it, so that all have something to read at once.
        local = layout.pod_ranks
        receives[me][:] = sends[me]
        self._intra_pod.exchange(
            [
                Transfer(i, sizes[a][0][b], sends[b], receives[a] if b == me else None)
                for i, a in enumerate(local)
                for b in local[i + 1 :] + local[:i]
            ]
        )
        if not layout.multi_pod:
            return

        others = [(pod, ranks) for pod, ranks in enumerate(layout.pods) if pod != layout.pod]
        outgoing_pairs = {pod: [(a, b) for a in local for b in ranks] for pod, ranks in others}
        incoming_pairs = {pod: [(a, b) for a in ranks for b in local] for pod, ranks in others}
        size = {
            (a, b): sizes[a][0][b]
            for p, _ in others
            for a, b in outgoing_pairs[p] + incoming_pairs[p]
        }
        outgoing, outgoing_parts = self._allocate_by_pod(outgoing_pairs, size)
        incoming, incoming_parts = self._allocate_by_pod(incoming_pairs, size)
        self._intra_pod.exchange(
            [
                Transfer(local.index(a), size[a, b], sends[b], outgoing_parts.get((a, b)))
                for pairs in outgoing_pairs.values()
                for a, b in pairs
            ]
        )
        if self._inter_pod:
            self._inter_pod.all_to_all(outgoing, incoming)
        self._intra_pod.exchange(
            [
                Transfer(
                    0, size[a, b], incoming_parts.get((a, b)), receives[a] if b == me else None
                )
                for pairs in incoming_pairs.values()
                for a, b in pairs
            ]
        )

    def flush(self) -> None:
        """Wait until everything that this rank sent to other pods has arrived."""
        if self._inter_pod:
            self._inter_pod.flush()

    def _agree(self, call: bytes, payload: Bytes | None = None) -> Sequence[Bytes]:
        """Raise unless every rank made this call. Given a `payload`, return each rank's."""
        layout, intra_pod = self._layout, self._intra_pod
        calls = self._local_calls(call, intra_pod.publish(call))
        payloads = (
            intra_pod.all_gather_bytes(payload) if payload is not None and len(calls) == 1 else []
        )
        if not layout.multi_pod:
            self._check_agreement(calls)
            return payloads
        by_rank: dict[int, Bytes] = {
            rank: bytes(each) for rank, each in zip(layout.pod_ranks, payloads, strict=False)
        }
        contribution = self._merge_across_pods(_Contribution(calls, by_rank, bytearray()), None)
        return [contribution.payloads[rank] for rank in sorted(contribution.payloads)]

    def _reduce_small(self, call: bytes, data: memoryview, reduction: Reduction) -> Bytes:
        agreed = self._intra_pod.publish(call, data)
        if agreed and not self._layout.multi_pod:
            return self._intra_pod.reduce_published(len(data), reduction)
        calls = self._local_calls(call, agreed)
        if not self._layout.multi_pod:
            self._check_agreement(calls)
        reduced = (
            self._intra_pod.reduce_published(len(data), reduction)
            if agreed and self._inter_pod
            else _EMPTY
        )
        contribution = _Contribution(calls, {}, bytearray(reduced))
        return self._merge_across_pods(contribution, reduction).reduced

    def _local_calls(self, call: bytes, agreed: bool) -> dict[bytes, list[int]]:
        """The ranks of this pod, grouped by the header that each just published."""
        if agreed:
            return {call.rstrip(): self._layout.pod_ranks}
        return agreement.ranks_by_header(self._layout.pod_ranks, self._intra_pod.headers())

    def _merge_across_pods(
        self, contribution: _Contribution, reduction: Reduction | None
    ) -> _Contribution:
        """Merge all pods' contributions on the leaders, and share the result within each pod."""

        def merge(left: _Contribution, right: _Contribution) -> _Contribution:
            calls = {
                c: left.calls.get(c, []) + right.calls.get(c, []) for c in left.calls | right.calls
            }
            if len(calls) == 1 and reduction and left.reduced:
                total = reduction.view(memoryview(left.reduced))
                reduction.fold([total, reduction.view(memoryview(right.reduced))], total)
            return _Contribution(calls, left.payloads | right.payloads, left.reduced)

        if self._inter_pod:
            contribution = self._inter_pod.merge(contribution, merge)
            if self._intra_pod.size > 1:
                self._intra_pod.all_gather_bytes(pickle.dumps(contribution))
        else:
            contribution = pickle.loads(self._intra_pod.all_gather_bytes(b"")[0])
        self._check_agreement(contribution.calls)
        return contribution

    def _check_agreement(self, calls: dict[bytes, list[int]]) -> None:
        if len(calls) > 1:
            raise agreement.disagreement(f"collective {self._state.entered}", calls)

    def _allocate_by_rank(
        self, sizes: Sequence[int]
    ) -> tuple[list[memoryview], dict[int, memoryview]]:
        """On a leader, allocate `sizes[rank]` bytes for each rank. Return views by pod and rank."""
        segments, parts = self._allocate_by_pod(dict(enumerate(self._layout.pods)), sizes)
        return list(segments.values()), parts

    def _allocate_by_pod(
        self, keys: dict[int, list[Any]], sizes: Any
    ) -> tuple[dict[int, memoryview], dict[Any, memoryview]]:
        """On a leader, allocate a buffer for each pod, with `sizes[key]` bytes for each key.

        Return the buffers by pod, and their parts by key.
        """
        if not self._inter_pod:
            return {}, {}
        flat = [key for each in keys.values() for key in each]
        memory = _allocate(sum(sizes[key] for key in flat))
        segments = split_buffer(memory, [sum(sizes[key] for key in each) for each in keys.values()])
        parts = split_buffer(memory, [sizes[key] for key in flat])
        return dict(zip(keys, segments, strict=True)), dict(zip(flat, parts, strict=True))


def _allocate(size: int) -> memoryview:
    return memoryview(bytearray(size))


def split_buffer(memory: memoryview, sizes: Sequence[int]) -> list[memoryview]:
    parts = []
    for size in sizes:
        parts.append(memory[:size])
        memory = memory[size:]
    return parts
