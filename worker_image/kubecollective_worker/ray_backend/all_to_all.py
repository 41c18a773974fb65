"""Sends each rank its own data: through shared memory in a pod, and over the channel between."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

from .channel import Channel
from .intra_pod import IntraPodCollectives, Transfer
from .layout import Layout
from .pieces import Part, Piece, cut
from .pipeline import Buffers, Pipeline, Steps


class AllToAll:
    """One call, on one rank. `sizes[a][b]` is the bytes that rank a sends to rank b."""

    def __init__(
        self,
        layout: Layout,
        intra_pod: IntraPodCollectives,
        sizes: Sequence[Sequence[int]],
        sends: Sequence[memoryview],
        receives: Sequence[memoryview],
    ) -> None:
        self._layout = layout
        self._intra_pod = intra_pod
        self._sizes = sizes
        self._sends = sends
        self._receives = receives

    def within_pod(self) -> None:
        local, me = self._layout.pod_ranks, self._layout.rank
        self._receives[me][:] = self._sends[me]
        # Each rank starts with the rank after it, so that all have something to read at once.
        self._intra_pod.exchange(
            [
                Transfer(
                    i, self._sizes[a][b], self._sends[b], self._receives[a] if b == me else None
                )
                for i, a in enumerate(local)
                for b in local[i + 1 :] + local[:i]
            ]
        )

    def across_pods(self, pipeline: Pipeline) -> None:
        channel = pipeline.channel
        if channel.direct:
            pod_of, pod = self._layout.pod_of, self._layout.pod
            sends, receives = (
                [(rank, each) for rank, each in enumerate(memory) if each and pod_of[rank] != pod]
                for memory in (self._sends, self._receives)
            )
            wait = channel.start(sends, receives)
            self.within_pod()
            wait()
        else:
            self.within_pod()
            pipeline.run(self._through_leaders(channel))

    def _through_leaders(self, channel: Channel) -> Iterator[Callable[[Buffers], Steps]]:
        """A message costs much here, so the leaders pack the data of all their ranks."""
        pods, pod = self._layout.pods, self._layout.pod
        for distance in range(1, len(pods)):
            ahead, behind = pods[(pod + distance) % len(pods)], pods[pod - distance]
            outgoing = cut(self._parts(pods[pod], ahead), channel.best_bytes)
            incoming = cut(self._parts(behind, pods[pod]), channel.best_bytes)
            for pieces in itertools.zip_longest(outgoing, incoming, fillvalue=Piece(0, [])):
                yield functools.partial(self._steps, channel, ahead[0], behind[0], *pieces)

    def _parts(self, sources: Sequence[int], destinations: Sequence[int]) -> list[Part]:
        me, sends, receives = self._layout.rank, self._sends, self._receives
        return [
            Part(
                a,
                self._sizes[a][b],
                sends[b] if a == me else None,
                receives[a] if b == me else None,
            )
            for a in sources
            for b in destinations
        ]

    def _steps(
        self,
        channel: Channel,
        destination: int,
        source: int,
        outgoing: Piece,
        incoming: Piece,
        buffers: Buffers,
    ) -> Steps:
        leads, ranks = self._layout.index == 0, self._layout.pod_ranks
        sent = buffers[0][: outgoing.size] if leads else None
        received = incoming.place(buffers[1]) if leads else None
        self._intra_pod.exchange(
            [
                Transfer(ranks.index(part.owner), part.size, part.data, into)
                for part, into in outgoing.unpacked(sent)
            ]
        )
        yield channel.start(
            [(destination, sent)] if sent else [], [(source, received)] if received else []
        )
        self._intra_pod.exchange(
            [Transfer(0, part.size, data, part.into) for part, data in incoming.unpacked(received)]
        )
