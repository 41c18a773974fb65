"""The actor that passes a large role's calls on to some of its ranks. It runs in a worker pod.

It returns the ranks' outcomes in batches, and cuts their output and their errors down so that the
coordinator's memory does not grow with the role. It decides nothing about a call.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from kubecollective_worker.contracts.calls import OutputChunk, RankOutcome, Reply
from kubecollective_worker.coordinator.actor_runtime import PodActors
from kubecollective_worker.coordinator.diagnosis import StepError
from kubecollective_worker.coordinator.fanout import Fanout, NumberedCall
from kubecollective_worker.sequencing.output import OutputBudget

#: How long an outcome waits for those of the relay's other ranks.
BATCH_SECONDS = 0.1
PING_SECONDS = 5.0

T = TypeVar("T")


@dataclass
class Batch:
    #: In order of arrival. None for a rank whose call failed.
    outcomes: dict[int, RankOutcome | None] = field(default_factory=dict)
    #: Of the ranks whose GPUs have failed, or gave wrong values. Only a call's first has details.
    errors: list[StepError] = field(default_factory=list)
    result_bytes: int = 0


class Relay:
    """Serves one epoch, and one call at a time."""

    def __init__(self, pods: Sequence[PodActors], batch_bytes: int) -> None:
        """An answer holds at most `batch_bytes` of output, and about as much of results."""
        self._fanout = Fanout(pods, self._on_error)
        self._batch_bytes = batch_bytes
        self._collector: _Collector | None = None
        self._delivering: set[asyncio.Future[Any]] = set()

    async def ping(self) -> None:
        await asyncio.sleep(PING_SECONDS)

    async def execute(self, ranks: Sequence[int], call: NumberedCall) -> Batch:
        """Send a call to these ranks, and return the first batch. `next_batch` gives the others."""
        self._collector = _Collector(len(ranks), self._batch_bytes)
        for delivery in self._fanout.execute(ranks, call, self._collector.add):
            self._delivering.add(delivery)
            delivery.add_done_callback(self._delivering.discard)  # It holds the rank's result.
        return await self._collector.take()

    async def next_batch(self) -> Batch:
        assert self._collector
        return await self._collector.take()

    async def printed(self, offsets: Mapping[int, int | None]) -> dict[int, OutputChunk]:
        chunks = {r: each for r, each in (await self._fanout.printed(offsets)).items() if each.data}
        budget = OutputBudget(self._batch_bytes, len(chunks))
        return {rank: budget.fit(chunk) for rank, chunk in chunks.items()}

    async def interrupt(self, number: int) -> None:
        self._fanout.interrupt(number)

    def _on_error(self, error: StepError) -> None:
        assert self._collector
        self._collector.note(error)


class _Collector:
    """Holds the outcomes of one call until the coordinator takes them."""

    def __init__(self, ranks: int, batch_bytes: int) -> None:
        self._errors: list[StepError] = []
        self._errors_taken = 0
        self._batches: collections.deque[Batch] = collections.deque()
        self._running, self._batch_bytes = ranks, batch_bytes
        self._output = OutputBudget(batch_bytes, ranks)
        #: The values of `peer_error` for which an exception has been passed on whole.
        self._described: set[bool] = set()
        self._by_pickle: dict[bytes, Any] = {}
        self._has_some, self._has_all = asyncio.Event(), asyncio.Event()

    def note(self, error: StepError) -> None:
        self._errors.append(replace(error, details="") if self._errors else error)

    def add(self, outcomes: Mapping[int, RankOutcome | None]) -> None:
        for rank, outcome in outcomes.items():
            if not self._batches or self._batches[-1].result_bytes >= self._batch_bytes:
                self._batches.append(Batch())
            batch = self._batches[-1]
            batch.outcomes[rank] = outcome and self._cut_down(outcome)
            if outcome and outcome.reply and outcome.reply.result:
                batch.result_bytes += len(outcome.reply.result)
        self._running -= len(outcomes)
        self._has_some.set()
        if not self._running:
            self._has_all.set()

    async def take(self) -> Batch:
        await self._has_some.wait()
        if len(self._batches) == 1:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._has_all.wait(), BATCH_SECONDS)
        batch = replace(self._batches.popleft(), errors=self._errors[self._errors_taken :])
        self._errors_taken = len(self._errors)
        if not self._batches:
            self._has_some.clear()
        return batch

    def _cut_down(self, outcome: RankOutcome) -> RankOutcome:
        tallies = {group: self._shared(tally) for group, tally in outcome.tallies.items()}
        return replace(
            outcome,
            reply=outcome.reply and self._cut_down_reply(outcome.reply),
            printed=self._shared(self._output.fit(outcome.printed)),
            entered=self._shared(outcome.entered),
            unfinished=self._shared(outcome.unfinished),
            tallies=self._shared(tallies),
        )

    def _cut_down_reply(self, reply: Reply) -> Reply:
        """A caller sees only the first exception that is no peer error, or else the first."""
        if raised := reply.raised:
            if raised.peer_error in self._described:
                raised = self._shared(replace(raised, traceback="", pickled=b""))
            self._described.add(raised.peer_error)
        return replace(reply, raised=raised, groups=self._shared(reply.groups))

    def _shared(self, value: T) -> T:
        """One object for all equal values, so that the coordinator unpickles it only once."""
        shared: T = self._by_pickle.setdefault(pickle.dumps(value), value)
        return shared
