"""Collectives among the pods' leaders, through Ray.

Small values go up and down a tree, in 2 log(pods) hops. Large buffers are cut into stripes, which
go round a ring several at a time, so that each leader sends at most twice the tensor's size,
however many pods there are.
"""

from __future__ import annotations

import collections
import itertools
import pickle
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

from kubecollective_worker.contracts.ranks import name_ranks

from .group_state import POLL_SECONDS, GroupState
from .layout import Layout
from .reduction import Reduction
from .segment import RELAY_CHUNK_BYTES
from .transport import PointToPointTransport, RecvRequest

if TYPE_CHECKING:
    from .gateway import RelayCall

T = TypeVar("T")
Stripe = Iterator[
    RecvRequest
]  # a generator of one stripe's steps; it yields each receive to wait for

_STRIPE_BYTES = RELAY_CHUNK_BYTES
_STRIPES_IN_FLIGHT = 4
_CALLS_IN_FLIGHT = 8


def tree(pod: int, pods: int) -> tuple[list[int], int | None, bool]:
    """A pod's children, nearest first; its parent; and whether the two are the tree's top pair.

    The tree is binomial except at the top: the roots of its two halves are each other's parent and
    exchange their values, which saves a hop.
    """
    children: list[int] = []
    span = 1
    while span < pods:
        if 2 * span >= pods:
            return children, pod ^ span, True
        if pod & span:
            return children, pod - span, False
        if pod + span < pods:
            children.append(pod + span)
        span *= 2
    return children, None, False


class InterPodCollectives:
    """The steps of a collective between pods. Only leaders have one."""

    def __init__(self, layout: Layout, state: GroupState, transport: PointToPointTransport) -> None:
        self._layout = layout
        self._state = state
        self._transport = transport
        self._pod = layout.pod
        self._pods = len(layout.pods)
        self._next, self._previous = (self._pod + 1) % self._pods, (self._pod - 1) % self._pods
        self._in_flight: collections.deque[RelayCall] = collections.deque()
        self._scratch: list[memoryview] = []

    def merge(self, value: T, merge: Callable[[T, T], T]) -> T:
        """Give every leader all leaders' values, merged in the order of their pods."""
        children, parent, is_top_pair = tree(self._pod, self._pods)
        assert parent is not None
        for child in children:
            value = merge(value, self._receive_value(child))
        self._send(parent, "tree", memoryview(pickle.dumps(value)))
        other: T = self._receive_value(parent)
        if is_top_pair:
            value = merge(value, other) if self._pod < parent else merge(other, value)
        else:
            value = other
        for child in reversed(children):
            self._send(child, "tree", memoryview(pickle.dumps(value)))
        return value

    def all_reduce(self, data: memoryview, reduction: Reduction) -> None:
        if self._pods == 2:
            self._run(
                self._all_reduce_pair(start, piece, reduction)
                for start, (piece,) in _stripes([data])
            )
            return
        size = -(-len(data) // self._pods // 64) * 64
        segments = [data[pod * size : (pod + 1) * size] for pod in range(self._pods)]
        self._run(
            itertools.chain(
                self._ring_reduce_scatter(start, pieces, reduction),
                self._ring_all_gather(start, pieces),
            )
            for start, pieces in _stripes(segments)
        )

    def reduce_scatter(self, segments: Sequence[memoryview], reduction: Reduction) -> None:
        """On pod i, replace `segments[i]` with its reduction over all pods."""
        self._run(
            self._ring_reduce_scatter(start, pieces, reduction)
            for start, pieces in _stripes(segments)
        )

    def all_gather(self, segments: Sequence[memoryview]) -> None:
        """Fill `segments[i]` from pod i."""
        self._run(self._ring_all_gather(start, pieces) for start, pieces in _stripes(segments))

    def broadcast(self, data: memoryview, root: int) -> None:
        def stripe(start: int, piece: memoryview) -> Stripe:
            if self._pod != root:
                yield self._post_recv(self._previous, start, piece)
            if self._next != root:
                self._send(self._next, start, piece)

        self._run(stripe(start, piece) for start, (piece,) in _stripes([data]))

    def all_to_all(
        self, outgoing: Mapping[int, memoryview], incoming: Mapping[int, memoryview]
    ) -> None:
        """Send `outgoing[pod]` straight to each pod, and fill `incoming[pod]` from it."""
        requests = [
            self._post_recv(pod, "all_to_all", into) for pod, into in incoming.items() if into
        ]
        for pod in sorted(outgoing, key=lambda pod: (pod - self._pod) % self._pods):
            if outgoing[pod]:
                self._send(pod, "all_to_all", outgoing[pod])
        for request in requests:
            self._wait(request)

    def flush(self, keep: int = 0) -> None:
        """Wait until at most `keep` sends are in flight. They are lost if this process exits."""
        while len(self._in_flight) > keep:
            self._state.wait(self._oldest_call_ended, lambda: "another pod's relay")
            self._in_flight.popleft()

    def _oldest_call_ended(self) -> bool:
        client, call = self._in_flight[0]
        return client.wait_done(call)

    def _ring_reduce_scatter(
        self, start: int, pieces: Sequence[memoryview], reduction: Reduction
    ) -> Stripe:
        scratch = self._scratch.pop() if self._scratch else memoryview(bytearray(_STRIPE_BYTES))
        for step in range(1, self._pods):
            tag, mine = ("reduce", start, step), pieces[(self._pod - step - 1) % self._pods]
            request = self._post_recv(self._previous, tag, scratch[: len(mine)]) if mine else None
            if piece := pieces[(self._pod - step) % self._pods]:
                self._send(self._next, tag, piece)
            if request:
                yield request
                out = reduction.view(mine)
                reduction.fold([reduction.view(scratch[: len(mine)]), out], out)
        self._scratch.append(scratch)

    def _all_reduce_pair(self, start: int, piece: memoryview, reduction: Reduction) -> Stripe:
        """For two pods: the same bytes as the ring sends, in one hop instead of two."""
        scratch = self._scratch.pop() if self._scratch else memoryview(bytearray(_STRIPE_BYTES))
        request = self._post_recv(self._next, start, scratch[: len(piece)])
        self._send(self._next, start, piece)
        yield request
        mine, theirs = reduction.view(piece), reduction.view(scratch[: len(piece)])
        reduction.fold([theirs, mine] if self._pod else [mine, theirs], mine)
        self._scratch.append(scratch)

    def _ring_all_gather(self, start: int, pieces: Sequence[memoryview]) -> Stripe:
        for step in range(1, self._pods):
            tag, missing = ("all_gather", start, step), pieces[(self._pod - step) % self._pods]
            request = self._post_recv(self._previous, tag, missing) if missing else None
            if piece := pieces[(self._pod - step + 1) % self._pods]:
                self._send(self._next, tag, piece)
            if request:
                yield request

    def _run(self, stripes: Iterable[Stripe]) -> None:
        """Interleave a few stripes, so that some are in flight while another is reduced."""
        waiting: collections.deque[tuple[Stripe, RecvRequest]] = collections.deque()
        unstarted = iter(stripes)
        while True:
            stripe = next(unstarted, None) if len(waiting) < _STRIPES_IN_FLIGHT else None
            if stripe is None:
                if not waiting:
                    return
                stripe, request = waiting.popleft()
                self._wait(request)
            if awaited := next(stripe, None):
                waiting.append((stripe, awaited))

    def _send(self, pod: int, step: Hashable, data: memoryview) -> None:
        leader = self._layout.pods[pod][0]
        self._in_flight += self._transport.start_send(leader, (self._state.entered, step), data)
        self.flush(keep=_CALLS_IN_FLIGHT)

    def _post_recv(self, pod: int, step: Hashable, into: memoryview | None) -> RecvRequest:
        leader = self._layout.pods[pod][0]
        return self._transport.post_recv(RecvRequest(leader, (self._state.entered, step), into))

    def _wait(self, request: RecvRequest) -> None:
        def awaited() -> str:
            ranks = self._layout.pods[self._layout.pod_of[cast(int, request.source)]]
            return f"the pod of {name_ranks(ranks)}"

        self._state.wait(lambda: request.pending.acquire(timeout=POLL_SECONDS), awaited)
        if request.error:
            self._state.check_collective()  # its error names the first rank to exit, not the last
            raise request.error

    def _receive_value(self, pod: int) -> Any:
        request = self._post_recv(pod, "tree", None)
        self._wait(request)
        assert request.buffer is not None
        return pickle.loads(request.buffer)


def _stripes(segments: Sequence[memoryview]) -> Iterator[tuple[int, list[memoryview]]]:
    for start in range(0, max(map(len, segments)), _STRIPE_BYTES):
        yield start, [segment[start : start + _STRIPE_BYTES] for segment in segments]
