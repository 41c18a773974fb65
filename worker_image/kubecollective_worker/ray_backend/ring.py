"""Large reductions and gathers, round a ring of pods. Every rank of every pod runs them.

Each pod has one *segment* of the data. A reduce-scatter leaves its reduction in that pod, and an
all-gather copies it from there to the others. An all-reduce is one after the other. A reduce and a
broadcast are the same two, with every segment but the root's empty. So a pod sends at most twice
the tensor's size, however many pods there are.

The first ranks of each pod are its *carriers*, and carrier i talks to carrier i of the next pod. A
*stripe* has one piece of each segment for each carrier. Pieces are never made smaller to employ
more carriers, since another message costs more than that saves. The pod reduces a piece just before
it is sent on, and shares it as soon as it has arrived, so memory use does not grow with the tensor.

How the data is cut into pieces changes no result, so both channels give the same bits. An element's
operands are combined from the pod after its segment's, round the ring, and by rank within each pod.
"""

import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence

from .channel import Wait
from .intra_pod import IntraPodCollectives, Transfer
from .layout import Layout
from .pieces import ALL_RANKS, Part, Piece, aligned, cut
from .pipeline import Buffers, Pipeline, Steps
from .reduction import Reduction

#: By pod, then by carrier. A pod's list is shorter, or empty, once its segment is used up.
Stripe = Sequence[Sequence[Piece]]

_MAX_CARRIERS = 4
_SWAP_BYTES = 2 << 20


class Ring:
    def __init__(self, layout: Layout, intra_pod: IntraPodCollectives, pipeline: Pipeline) -> None:
        self._layout = layout
        self._intra_pod = intra_pod
        self._channel = channel = pipeline.channel
        self._pipeline = pipeline
        self._carriers = min(_MAX_CARRIERS, *map(len, layout.pods)) if channel.direct else 1

    def all_reduce(self, data: memoryview, reduction: Reduction) -> None:
        def steps(stripe: Stripe, buffers: Buffers) -> Steps:
            result = yield from self._reduce(stripe, buffers, reduction)
            yield from self._gather(stripe, buffers, result, shared=False)

        pods = len(self._layout.pods)
        if pods == 2 and len(data) <= _SWAP_BYTES:
            whole = [[Part(ALL_RANKS, len(data), data, data)]]
            self._run(whole, functools.partial(self._swap, reduction))
            return
        size = aligned(len(data) / pods)
        segments = [data[pod * size :][:size] for pod in range(pods)]
        self._run([[Part(ALL_RANKS, len(each), each, each)] for each in segments], steps)

    def reduce_scatter(
        self, parts: Sequence[memoryview], into: memoryview, reduction: Reduction
    ) -> None:
        """Give rank i the reduction of all ranks' `parts[i]`."""

        def steps(stripe: Stripe, buffers: Buffers) -> Steps:
            result = yield from self._reduce(stripe, buffers, reduction)
            self._give_to_owners(stripe[self._layout.pod], result)

        def part(rank: int) -> Part:
            wanted = into if rank == self._layout.rank else None
            return Part(rank, len(parts[rank]), parts[rank], wanted)

        self._run([list(map(part, ranks)) for ranks in self._layout.pods], steps)

    def all_gather(self, parts: Sequence[memoryview]) -> None:
        """Fill `parts[i]` from rank i."""

        def steps(stripe: Stripe, buffers: Buffers) -> Steps:
            pieces, ranks = stripe[self._layout.pod], self._layout.pod_ranks
            self._intra_pod.exchange(
                [
                    Transfer(ranks.index(part.owner), part.size, part.data, part.into)
                    for piece in pieces
                    for part in piece.parts
                ]
            )
            own = self._own(pieces)
            yield from self._gather(stripe, buffers, own and own.packed(), shared=True)

        def part(rank: int) -> Part:
            return Part(rank, len(parts[rank]), parts[rank], parts[rank])

        self._run([list(map(part, ranks)) for ranks in self._layout.pods], steps)

    def _run(
        self, segments: Sequence[Sequence[Part]], steps: Callable[[Stripe, Buffers], Steps]
    ) -> None:
        def for_carriers(segment: Sequence[Part]) -> Iterator[list[Piece]]:
            pieces = cut(segment, self._channel.best_bytes)
            return iter(lambda: list(itertools.islice(pieces, self._carriers)), [])

        stripes = itertools.zip_longest(*map(for_carriers, segments), fillvalue=())
        self._pipeline.run(functools.partial(steps, stripe) for stripe in stripes)

    def _reduce(
        self, stripe: Stripe, buffers: Buffers, reduction: Reduction
    ) -> Generator[Wait, None, memoryview | None]:
        """The steps of a reduce-scatter. Return this carrier's piece of the pod's segment.

        The pod adds its operands to the `partial` result where that arrived. The `total` is sent on
        from there, while the next partial result arrives in the other buffer.
        """
        partial = None
        for step in range(1, len(stripe)):
            pieces, upcoming = self._behind(stripe, step), self._own(self._behind(stripe, step + 1))
            own = self._own(pieces)
            if own and step == 1 and self._intra_pod.size == 1:
                total: memoryview | None = own.packed()
            else:
                total = own and buffers[step % 2][: own.size]
                self._reduce_in_pod(pieces, partial, total, reduction)
            partial = upcoming and buffers[(step + 1) % 2][: upcoming.size]
            yield self._pass_on(total, partial)
        pieces = stripe[self._layout.pod]
        own = self._own(pieces)
        result = own and own.place(buffers[len(stripe) % 2])
        self._reduce_in_pod(pieces, partial, result, reduction)
        return result

    def _gather(
        self, stripe: Stripe, buffers: Buffers, block: memoryview | None, shared: bool
    ) -> Steps:
        """The steps of an all-gather, from this carrier's `block` of the pod's segment.

        `shared` says whether the pod's other ranks have that already.
        """
        for step in range(len(stripe) - 1):
            upcoming = self._own(self._behind(stripe, step + 1))
            arriving = upcoming and upcoming.place(buffers[step % 2])
            wait = self._pass_on(block, arriving)
            if step or not shared:
                self._share(self._behind(stripe, step), block)
            yield wait
            block = arriving
        self._share(self._behind(stripe, len(stripe) - 1), block)

    def _swap(self, reduction: Reduction, stripe: Stripe, buffers: Buffers) -> Steps:
        """An all-reduce of two pods: the same bytes in one hop instead of two, with more adding."""
        (pieces,) = stripe
        own = self._own(pieces)
        ours, theirs = own and own.packed(), own and buffers[0][: own.size]
        if self._intra_pod.size > 1:
            self._reduce_in_pod(pieces, None, ours, reduction)
        yield self._pass_on(ours, theirs)
        if ours and theirs:
            operands = [reduction.view(ours), reduction.view(theirs)]
            reduction.fold(operands[::-1] if self._layout.pod else operands, operands[0])
        self._share(pieces, ours)

    def _reduce_in_pod(
        self,
        pieces: Sequence[Piece],
        partial: memoryview | None,
        into: memoryview | None,
        reduction: Reduction,
    ) -> None:
        if pieces:
            parts = [piece.packed() for piece in pieces]
            self._intra_pod.reduce_scatter(parts, into, reduction, partial)

    def _share(self, pieces: Sequence[Piece], block: memoryview | None) -> None:
        """Give all ranks of the pod the `block` of each carrier."""
        self._intra_pod.exchange([transfer for _, transfer in self._transfers(pieces, block)])

    def _give_to_owners(self, pieces: Sequence[Piece], block: memoryview | None) -> None:
        """As `_share`, for parts that only one rank wants. Its own need no shared memory."""
        needed = []
        for owner, transfer in self._transfers(pieces, block):
            if owner != self._layout.pod_ranks[transfer.source]:
                needed.append(transfer)
            elif transfer.into and transfer.data and transfer.into is not transfer.data:
                transfer.into[:] = transfer.data
        self._intra_pod.exchange(needed)

    def _transfers(
        self, pieces: Sequence[Piece], block: memoryview | None
    ) -> Iterator[tuple[int, Transfer]]:
        for carrier, piece in enumerate(pieces):
            for part, data in piece.unpacked(block if carrier == self._layout.index else None):
                yield part.owner, Transfer(carrier, part.size, data, part.into)

    def _pass_on(self, data: memoryview | None, into: memoryview | None) -> Wait:
        """Start to send to the next pod, and to receive from the previous one."""
        pods, pod, index = self._layout.pods, self._layout.pod, self._layout.index
        return self._channel.start(
            [(pods[(pod + 1) % len(pods)][index], data)] if data else [],
            [(pods[pod - 1][index], into)] if into else [],
        )

    def _behind(self, stripe: Stripe, steps: int) -> Sequence[Piece]:
        """The pieces of the segment of the pod that is this many steps before ours in the ring."""
        return stripe[(self._layout.pod - steps) % len(stripe)]

    def _own(self, pieces: Sequence[Piece]) -> Piece | None:
        """The piece that this rank carries, if any."""
        return pieces[self._layout.index] if self._layout.index < len(pieces) else None
