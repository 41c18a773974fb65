"""The collective algorithms on raw memory: check agreement, then move data in and between pods.

Between pods, small data is sent along with the agreement check, so it costs one trip.
"""

import pickle
from collections.abc import Sequence
from typing import Any

from . import agreement, tree
from .all_to_all import AllToAll
from .channel import Channel
from .group_state import GroupState
from .intra_pod import IntraPodCollectives, Transfer
from .ipc import Bytes
from .layout import Layout
from .pieces import split_buffer
from .pipeline import Pipeline
from .reduction import Reduction
from .ring import Ring

SMALL_BYTES = 256 << 10
_EMPTY = memoryview(bytearray())


#: What one or more pods bring to a collective, which the leaders merge up a tree: the ranks that
#: gave each header, small payloads by rank, and the partial result of a small reduction.
#: A plain tuple pickles several times faster than a named one.
_Contribution = tuple[dict[bytes, list[int]], dict[int, Bytes], bytearray]


class Collectives:
    """One rank's collectives. Not thread-safe. `call` is the header from `agreement.header`."""

    def __init__(
        self,
        layout: Layout,
        state: GroupState,
        intra_pod: IntraPodCollectives,
        channel: Channel | None,
    ) -> None:
        """A group in one pod has no `channel`."""
        self._layout = layout
        self._state = state
        self._intra_pod = intra_pod
        self.channel = channel
        self._pipeline = pipeline = channel and Pipeline(channel)
        self._ring = pipeline and Ring(layout, intra_pod, pipeline)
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

    def reduce(self, call: bytes, data: memoryview, root: int | None, reduction: Reduction) -> None:
        """Replace `data` with the reduction on `root`, or if that is None, on all ranks."""
        wanted = root is None or root == self._layout.rank
        if len(data) <= self._small_bytes:
            result = self._reduce_small(call, data, reduction)
            if wanted:
                data[:] = result
        else:
            self._agree(call)
            if not self._ring:
                self._intra_pod.reduce(data, wanted, reduction)
            elif root is None:
                self._ring.all_reduce(data, reduction)
            else:
                self._ring.reduce_scatter(only_for(self._layout, root, data), data, reduction)
        if wanted:
            reduction.finish(data, self._layout.world_size)

    def reduce_scatter(
        self, call: bytes, parts: Sequence[memoryview], into: memoryview, reduction: Reduction
    ) -> None:
        layout, sizes = self._layout, [len(part) for part in parts]
        if layout.multi_pod and sum(sizes) <= SMALL_BYTES:
            result = self._reduce_small(call, memoryview(b"".join(parts)), reduction)
            into[:] = split_buffer(memoryview(result), sizes)[layout.rank]
        else:
            self._agree(call)
            (self._ring or self._intra_pod).reduce_scatter(parts, into, reduction)
        reduction.finish(into, layout.world_size)

    def broadcast(self, call: bytes, data: memoryview, root: int) -> None:
        layout = self._layout
        if layout.multi_pod and len(data) <= SMALL_BYTES:
            data[:] = self._agree(call, data if layout.rank == root else b"")[root]
            return
        self._agree(call)
        if self._ring:
            self._ring.all_gather(only_for(layout, root, data))
        else:
            self._intra_pod.exchange([Transfer(root, len(data), data, data)])

    def all_gather(self, call: bytes, data: memoryview, into: Sequence[memoryview]) -> None:
        if self._layout.multi_pod and sum(map(len, into)) <= SMALL_BYTES:
            for each, payload in zip(into, self._agree(call, data), strict=True):
                each[:] = payload
            return
        self._agree(call)
        if self._ring:
            into[self._layout.rank][:] = data
            self._ring.all_gather(into)
        else:
            self._intra_pod.exchange(
                [Transfer(rank, len(each), data, each) for rank, each in enumerate(into)]
            )

    def all_to_all(
        self, call: bytes, sends: Sequence[memoryview], receives: Sequence[memoryview]
    ) -> None:
        """Send `sends[i]` to rank i, and fill `receives[i]` from it.

        This also implements gather and scatter, which leave most of the buffers empty.
        """
        sizes = self.all_gather_object(call, ([len(s) for s in sends], [len(r) for r in receives]))
        agreement.check_sizes(self._state.entered, sizes)
        sent = [each for each, _ in sizes]
        exchange = AllToAll(self._layout, self._intra_pod, sent, sends, receives)
        if self._pipeline:
            exchange.across_pods(self._pipeline)
        else:
            exchange.within_pod()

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
        _, by_rank, _ = self._merge_across_pods((calls, by_rank, bytearray()), None)
        return [by_rank[rank] for rank in sorted(by_rank)]

    def _reduce_small(self, call: bytes, data: memoryview, reduction: Reduction) -> Bytes:
        agreed = self._intra_pod.publish(call, data)
        if agreed and not self._layout.multi_pod:
            return self._intra_pod.reduce_published(len(data), reduction)
        calls = self._local_calls(call, agreed)
        if not self._layout.multi_pod:
            self._check_agreement(calls)
        reduced = (
            self._intra_pod.reduce_published(len(data), reduction)
            if agreed and self._layout.index == 0
            else _EMPTY
        )
        _, _, total = self._merge_across_pods((calls, {}, bytearray(reduced)), reduction)
        return total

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
            (calls, payloads, reduced), (other_calls, other_payloads, other_reduced) = left, right
            calls = {c: calls.get(c, []) + other_calls.get(c, []) for c in calls | other_calls}
            if len(calls) == 1 and reduction and reduced:
                total = reduction.view(memoryview(reduced))
                reduction.fold([total, reduction.view(memoryview(other_reduced))], total)
            return calls, payloads | other_payloads, reduced

        if self.channel and self._layout.index == 0:
            merged = tree.merge_all(self._layout, self.channel, contribution, merge)
            if self._intra_pod.size > 1:
                self._intra_pod.all_gather_bytes(pickle.dumps(merged))
        else:
            merged = pickle.loads(self._intra_pod.all_gather_bytes(b"")[0])
        calls, _, _ = merged
        self._check_agreement(calls)
        return merged

    def _check_agreement(self, calls: dict[bytes, list[int]]) -> None:
        if len(calls) > 1:
            raise agreement.disagreement(f"collective {self._state.entered}", calls)


def only_for(layout: Layout, rank: int, memory: memoryview) -> list[memoryview]:
    """A buffer for each rank: `memory` for `rank`, and empty ones for the others."""
    return [memory if each == rank else _EMPTY for each in range(layout.world_size)]
