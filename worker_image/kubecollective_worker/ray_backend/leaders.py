"""Collectives among the pods' leaders, through Ray.

Small things go up and down a tree, in 2 log(pods) hops. Large things go round a ring in stripes,
several at a time, so that each leader sends twice the tensor at most, however many pods there are.
"""

from __future__ import annotations

import collections
import itertools
import pickle
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

from .layout import Layout
from .postman import Postman, Receipt
from .reduction import Reduction
from .roster import POLL_SECONDS, Roster, name_ranks
from .segment import RELAY_CELL_BYTES

if TYPE_CHECKING:
    from .gateway import Call

T = TypeVar("T")
Stripe = Iterator[Receipt]  # one stripe's steps, paused wherever it waits for a message

_STRIPE_BYTES = RELAY_CELL_BYTES
_STRIPES_IN_FLIGHT = 4
_CALLS_IN_FLIGHT = 8


def tree(pod: int, pods: int) -> tuple[list[int], int | None, bool]:
    """A pod's children, nearest first; its parent; and whether that is really its equal.

    A binomial tree, but for the last edge: the roots of the two halves swap, which saves a hop.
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


class Leaders:
    def __init__(self, layout: Layout, roster: Roster, postman: Postman) -> None:
        self._layout = layout
        self._roster = roster
        self._postman = postman
        self._pod = layout.pod
        self._pods = len(layout.pods)
        self._next, self._previous = (self._pod + 1) % self._pods, (self._pod - 1) % self._pods
        self._calls: collections.deque[Call] = collections.deque()
        self._scratch: list[memoryview] = []

    def merge(self, value: T, merge: Callable[[T, T], T]) -> T:
        """Give every leader all leaders' values, merged in the order of their pods."""
        children, parent, equal = tree(self._pod, self._pods)
        assert parent is not None
        for child in children:
            value = merge(value, self._receive_value(child))
        self._send(parent, "tree", memoryview(pickle.dumps(value)))
        other: T = self._receive_value(parent)
        if equal:
            value = merge(value, other) if self._pod < parent else merge(other, value)
        else:
            value = other
        for child in reversed(children):
            self._send(child, "tree", memoryview(pickle.dumps(value)))
        return value

    def all_reduce(self, data: memoryview, reduction: Reduction) -> None:
        if self._pods == 2:
            self._run(self._trade(start, piece, reduction) for start, (piece,) in _stripes([data]))
            return
        size = -(-len(data) // self._pods // 64) * 64
        segments = [data[pod * size : (pod + 1) * size] for pod in range(self._pods)]
        self._run(
            itertools.chain(self._reduce(start, pieces, reduction), self._spread(start, pieces))
            for start, pieces in _stripes(segments)
        )

    def reduce_scatter(self, segments: Sequence[memoryview], reduction: Reduction) -> None:
        """Leave the reduction of `segments[i]` in that place on pod i."""
        self._run(self._reduce(start, pieces, reduction) for start, pieces in _stripes(segments))

    def all_gather(self, segments: Sequence[memoryview]) -> None:
        """Fill `segments[i]` from pod i."""
        self._run(self._spread(start, pieces) for start, pieces in _stripes(segments))

    def broadcast(self, data: memoryview, root: int) -> None:
        def stripe(start: int, piece: memoryview) -> Stripe:
            if self._pod != root:
                yield self._expect(self._previous, start, piece)
            if self._next != root:
                self._send(self._next, start, piece)

        self._run(stripe(start, piece) for start, (piece,) in _stripes([data]))

    def swap(self, outgoing: Mapping[int, memoryview], incoming: Mapping[int, memoryview]) -> None:
        """Send and receive directly, by pod."""
        receipts = [self._expect(pod, "swap", into) for pod, into in incoming.items() if into]
        for pod in sorted(outgoing, key=lambda pod: (pod - self._pod) % self._pods):
            if outgoing[pod]:
                self._send(pod, "swap", outgoing[pod])
        for receipt in receipts:
            self._await(receipt)

    def settle(self, keep: int = 0) -> None:
        """Wait until what was sent has arrived. It would be lost if this process exited first."""
        while len(self._calls) > keep:
            self._roster.wait(self._oldest_call_ended, lambda: "another pod's relay")
            self._calls.popleft()

    def _oldest_call_ended(self) -> bool:
        line, call = self._calls[0]
        return line.settled(call)

    def _reduce(self, start: int, pieces: Sequence[memoryview], reduction: Reduction) -> Stripe:
        scratch = self._scratch.pop() if self._scratch else memoryview(bytearray(_STRIPE_BYTES))
        for step in range(1, self._pods):
            tag, mine = ("reduce", start, step), pieces[(self._pod - step - 1) % self._pods]
            receipt = self._expect(self._previous, tag, scratch[: len(mine)]) if mine else None
            if piece := pieces[(self._pod - step) % self._pods]:
                self._send(self._next, tag, piece)
            if receipt:
                yield receipt
                out = reduction.view(mine)
                reduction.fold([reduction.view(scratch[: len(mine)]), out], out)
        self._scratch.append(scratch)

    def _trade(self, start: int, piece: memoryview, reduction: Reduction) -> Stripe:
        """For two pods: the same bytes as the ring sends, in one hop instead of two."""
        scratch = self._scratch.pop() if self._scratch else memoryview(bytearray(_STRIPE_BYTES))
        receipt = self._expect(self._next, start, scratch[: len(piece)])
        self._send(self._next, start, piece)
        yield receipt
        mine, theirs = reduction.view(piece), reduction.view(scratch[: len(piece)])
        reduction.fold([theirs, mine] if self._pod else [mine, theirs], mine)
        self._scratch.append(scratch)

    def _spread(self, start: int, pieces: Sequence[memoryview]) -> Stripe:
        for step in range(1, self._pods):
            tag, missing = ("spread", start, step), pieces[(self._pod - step) % self._pods]
            receipt = self._expect(self._previous, tag, missing) if missing else None
            if piece := pieces[(self._pod - step + 1) % self._pods]:
                self._send(self._next, tag, piece)
            if receipt:
                yield receipt

    def _run(self, stripes: Iterable[Stripe]) -> None:
        """Advance a few stripes in turn, so that some travel while another is reduced."""
        waiting: collections.deque[tuple[Stripe, Receipt]] = collections.deque()
        fresh = iter(stripes)
        while True:
            stripe = next(fresh, None) if len(waiting) < _STRIPES_IN_FLIGHT else None
            if stripe is None:
                if not waiting:
                    return
                stripe, receipt = waiting.popleft()
                self._await(receipt)
            if awaited := next(stripe, None):
                waiting.append((stripe, awaited))

    def _send(self, pod: int, step: Hashable, data: memoryview) -> None:
        leader = self._layout.pods[pod][0]
        self._calls += self._postman.start_send(leader, (self._roster.entered, step), data)
        self.settle(keep=_CALLS_IN_FLIGHT)

    def _expect(self, pod: int, step: Hashable, into: memoryview | None) -> Receipt:
        leader = self._layout.pods[pod][0]
        return self._postman.expect(Receipt(leader, (self._roster.entered, step), into))

    def _await(self, receipt: Receipt) -> None:
        def awaited() -> str:
            ranks = self._layout.pods[self._layout.pod_of[cast(int, receipt.source)]]
            return f"the pod of {name_ranks(ranks)}"

        self._roster.wait(lambda: receipt.pending.acquire(timeout=POLL_SECONDS), awaited)
        if receipt.error:
            self._roster.check_collective()  # which names the first rank to go, not the last
            raise receipt.error

    def _receive_value(self, pod: int) -> Any:
        receipt = self._expect(pod, "tree", None)
        self._await(receipt)
        assert receipt.buffer is not None
        return pickle.loads(receipt.buffer)


def _stripes(segments: Sequence[memoryview]) -> Iterator[tuple[int, list[memoryview]]]:
    for start in range(0, max(map(len, segments)), _STRIPE_BYTES):
        yield start, [segment[start : start + _STRIPE_BYTES] for segment in segments]
