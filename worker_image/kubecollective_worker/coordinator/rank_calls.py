"""Carries the calls of one epoch to its ranks: directly, or in a large role through relays.

Each actor call costs the coordinator a good part of a millisecond inside Ray. So with thousands of
ranks it calls only a few relays, which call the ranks side by side, in the worker pods.
"""

from __future__ import annotations

import asyncio
import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from kubecollective_worker.contracts.calls import OutputChunk
from kubecollective_worker.contracts.limits import MAX_UNSENT_OUTPUT_BYTES
from kubecollective_worker.coordinator.actor_runtime import ActorRuntime, PodActors
from kubecollective_worker.coordinator.diagnosis import StepError
from kubecollective_worker.coordinator.epoch import Epoch
from kubecollective_worker.coordinator.fanout import Fanout, NumberedCall
from kubecollective_worker.coordinator.relay_client import RelayClient
from kubecollective_worker.sequencing.interface import Deliver

#: A role with more ranks than this has relays.
MAX_DIRECT_RANKS = 64
#: A relay serves whole pods, and so more ranks than this only if one pod has more.
RANKS_PER_RELAY = 256


class RankCalls:
    def __init__(
        self,
        runtime: ActorRuntime,
        epoch: Epoch,
        on_error: Callable[[StepError], None],
        abandon: Callable[[str], None],
    ) -> None:
        """`epoch` must be prepared. `abandon` gets the cause if a relay is lost during a call."""
        size = epoch.role.ranks_per_pod
        pods = [
            PodActors(container.agent, {rank: epoch.actors[rank] for rank in _ranks(index, size)})
            for index, container in enumerate(epoch.containers)
        ]
        #: Who calls which ranks.
        self._callers: dict[range, Fanout | RelayClient] = {}
        if len(epoch.actors) <= MAX_DIRECT_RANKS:
            self._callers[range(len(epoch.actors))] = Fanout(pods, on_error)
            return
        count = max(1, RANKS_PER_RELAY // size)
        firsts = range(0, len(pods), count)
        for first in firsts:
            pod, container = epoch.members[first]
            cause = f"the process in pod {pod.name} that relays calls to the ranks was lost"
            self._callers[range(first * size, (first + count) * size)] = RelayClient(
                runtime,
                container.node,
                pods[first : first + count],
                MAX_UNSENT_OUTPUT_BYTES // len(firsts),
                on_error,
                partial(abandon, cause),
            )

    def execute(
        self, ranks: Sequence[int], call: NumberedCall, deliver: Deliver
    ) -> list[asyncio.Future[Any]]:
        sent = [caller.execute(own, call, deliver) for caller, own in self._by_caller(ranks)]
        return [future for futures in sent for future in futures]

    async def printed(self, offsets: Mapping[int, int | None]) -> dict[int, OutputChunk]:
        answers = await asyncio.gather(
            *(
                caller.printed({rank: offsets[rank] for rank in own})
                for caller, own in self._by_caller(list(offsets))
            )
        )
        return {rank: chunk for answer in answers for rank, chunk in answer.items()}

    def interrupt(self, number: int) -> None:
        for caller in self._callers.values():
            caller.interrupt(number)

    def close(self) -> None:
        """End the relays for good, once the epoch is over."""
        for served, caller in list(self._callers.items()):
            if isinstance(caller, RelayClient):
                caller.stop()
                del self._callers[served]

    def _by_caller(self, ranks: Sequence[int]) -> Iterator[tuple[Fanout | RelayClient, list[int]]]:
        ordered = sorted(ranks)
        for served, caller in self._callers.items():
            start, stop = (bisect.bisect_left(ordered, end) for end in (served.start, served.stop))
            if start < stop:
                yield caller, ordered[start:stop]


def _ranks(pod_index: int, ranks_per_pod: int) -> range:
    return range(pod_index * ranks_per_pod, (pod_index + 1) * ranks_per_pod)
