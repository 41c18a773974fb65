"""Makes one actor call for each rank, or for each agent, of some pods.

The coordinator does this itself for a small role. For a large one, each of its relays does.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kubecollective_worker.contracts.calls import OutputChunk, RankOutcome
from kubecollective_worker.contracts.errors import FormationError
from kubecollective_worker.coordinator.actor_runtime import ActorRaised, PodActors
from kubecollective_worker.coordinator.diagnosis import StepError, step_error
from kubecollective_worker.sequencing.delivery import deliver_each
from kubecollective_worker.sequencing.interface import Deliver

_READ_SECONDS = 2.0


@dataclass(frozen=True)
class NumberedCall:
    """The arguments of each rank's `execute`."""

    epoch: int
    number: int
    #: A `Request`, or a reference to one.
    request: Any
    ended_links: Mapping[str, int]


class Fanout:
    def __init__(self, pods: Sequence[PodActors], on_error: Callable[[StepError], None]) -> None:
        """`on_error` hears of a rank whose GPU has failed. It lives, so no agent reports it."""
        self._pods, self._on_error = pods, on_error
        self._pod_of = {rank: pod for pod in pods for rank in pod.ranks}
        self._latest_call: dict[int, int] = {}

    def execute(
        self, ranks: Sequence[int], call: NumberedCall, deliver: Deliver
    ) -> list[asyncio.Future[Any]]:
        self._latest_call |= dict.fromkeys(ranks, call.number)
        arguments = (call.epoch, call.number, call.request, call.ended_links)
        sent = {rank: self._pod_of[rank].ranks[rank].execute(*arguments) for rank in ranks}
        return deliver_each({rank: self._outcome(rank, sent[rank]) for rank in ranks}, deliver)

    async def printed(self, offsets: Mapping[int, int | None]) -> dict[int, OutputChunk]:
        """As `Ranks.printed`. A pod that does not answer in time is left out."""
        reads = []
        for pod in self._pods:
            if wanted := {
                rank: (self._latest_call.get(rank, -1), offsets[rank] or 0)
                for rank in pod.ranks
                if rank in offsets
            }:
                reads.append(asyncio.wait_for(pod.agent.printed(wanted), _READ_SECONDS))
        answers = await asyncio.gather(*reads, return_exceptions=True)
        return {r: chunk for pod in answers if isinstance(pod, dict) for r, chunk in pod.items()}

    def interrupt(self, number: int) -> None:
        for pod in self._pods:
            pod.agent.interrupt(number)

    async def _outcome(self, rank: int, sent: Awaitable[RankOutcome]) -> RankOutcome:
        try:
            return await sent
        except ActorRaised as error:
            if isinstance(error.cause, FormationError):
                self._on_error(step_error(rank, error.cause, str(error)))
            raise
