"""The actor that passes a large role's calls on to some of its ranks. It runs in a worker pod.

It returns the ranks' outcomes in batches, and cuts their output and their errors down so that the
coordinator's memory does not grow with the role. It decides nothing about a call.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kubecollective_worker.contracts.calls import OutputChunk, RankOutcome
from kubecollective_worker.coordinator.actor_runtime import PodActors
from kubecollective_worker.coordinator.diagnosis import StepError
from kubecollective_worker.coordinator.fanout import Fanout, NumberedCall
from kubecollective_worker.sequencing.output import OutputBudget

#: How long an outcome waits for those of the relay's other ranks.
BATCH_SECONDS = 0.1
PING_SECONDS = 5.0


@dataclass
class Batch:
    #: In order of arrival. None for a rank whose call failed.
    outcomes: dict[int, RankOutcome | None] = field(default_factory=dict)
    #: Of the first rank whose GPU has failed.
    error: StepError | None = None


class Relay:
    """Serves one epoch, and one call at a time."""

    def __init__(self, pods: Sequence[PodActors], output_bytes: int) -> None:
        """One answer holds at most `output_bytes` of output."""
        self._fanout = Fanout(pods, self._on_error)
        self._output_bytes = output_bytes
        self._collector: _Collector | None = None

    async def ping(self) -> None:
        await asyncio.sleep(PING_SECONDS)

    async def execute(self, ranks: Sequence[int], call: NumberedCall) -> Batch:
        """Send a call to these ranks, and return the first batch. `next_batch` gives the others."""
        self._collector = _Collector(len(ranks), self._output_bytes)
        self._delivering = self._fanout.execute(ranks, call, self._collector.add)
        return await self._collector.take()

    async def next_batch(self) -> Batch:
        assert self._collector
        return await self._collector.take()

    async def printed(self, offsets: Mapping[int, int | None]) -> dict[int, OutputChunk]:
        chunks = {r: each for r, each in (await self._fanout.printed(offsets)).items() if each.data}
        budget = OutputBudget(self._output_bytes, len(chunks))
        return {rank: budget.fit(chunk) for rank, chunk in chunks.items()}

    async def interrupt(self, number: int) -> None:
        self._fanout.interrupt(number)

    def _on_error(self, error: StepError) -> None:
        assert self._collector
        self._collector.batch.error = self._collector.batch.error or error


class _Collector:
    """Holds the outcomes of one call until the coordinator takes them."""

    def __init__(self, ranks: int, output_bytes: int) -> None:
        self.batch = Batch()
        self._running = ranks
        self._output = OutputBudget(output_bytes, ranks)
        #: The values of `peer_error` for which an exception has been passed on whole.
        self._described: set[bool] = set()
        self._has_some, self._has_all = asyncio.Event(), asyncio.Event()

    def add(self, outcomes: Mapping[int, RankOutcome | None]) -> None:
        for rank, outcome in outcomes.items():
            self.batch.outcomes[rank] = outcome and self._cut_down(outcome)
        self._running -= len(outcomes)
        self._has_some.set()
        if not self._running:
            self._has_all.set()

    async def take(self) -> Batch:
        await self._has_some.wait()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._has_all.wait(), BATCH_SECONDS)
        self._has_some.clear()
        batch, self.batch = self.batch, Batch()
        return batch

    def _cut_down(self, outcome: RankOutcome) -> RankOutcome:
        """A caller sees only the first exception that is no peer error, or else the first."""
        reply: Any = outcome.reply
        if raised := reply and reply.raised:
            if raised.peer_error in self._described:
                reply = replace(reply, raised=replace(raised, traceback="", pickled=b""))
            self._described.add(raised.peer_error)
        return replace(outcome, reply=reply, printed=self._output.fit(outcome.printed))
