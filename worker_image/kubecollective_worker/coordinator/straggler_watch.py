"""Follows one epoch's ranks, and names a straggler once two measurements in a row show it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections.abc import Mapping
from dataclasses import replace

from kubecollective_worker.contracts.progress import CollectiveSeconds
from kubecollective_worker.contracts.protocol import StragglerReport
from kubecollective_worker.coordinator import stragglers
from kubecollective_worker.coordinator.actor_runtime import ActorCallError
from kubecollective_worker.coordinator.epoch import Epoch
from kubecollective_worker.coordinator.stragglers import Suspect

#: The stacks are sampled for two steps, but within these limits.
_SAMPLE_SECONDS = (3.0, 60.0)
#: Another rank takes a straggler's place if it is so many times as slow.
_WORSE = 1.5


class StragglerWatch:
    def __init__(self, epoch: Epoch) -> None:
        self.straggler: StragglerReport | None = None
        self._epoch = epoch
        #: A rank that one measurement has shown to be slow, and the search for its slow line.
        self._candidate: tuple[Suspect, asyncio.Task[str]] | None = None
        #: When a measurement first showed that the straggler is no longer slow.
        self._recovered: float | None = None
        self._healthy_step = 0.0

    def update(self, ranks: Mapping[int, CollectiveSeconds]) -> None:
        self._healthy_step = stragglers.healthy_step(ranks, self._healthy_step)
        suspect = functools.partial(stragglers.suspect, ranks, healthy_step=self._healthy_step)
        if self.straggler:
            self._follow(self.straggler, suspect(self.straggler.rank))
        if self._candidate:
            first, line = self._candidate
            again = suspect(first.rank)
            if line.done() and not (again and again.measured.time == first.measured.time):
                self._candidate = None
                if again and again.begins:
                    self._name(again, line.result())
        elif (found := suspect()) and found.begins:
            known = self.straggler
            if not known or (found.rank != known.rank and found.slowdown > _WORSE * known.slowdown):
                self._candidate = (found, asyncio.create_task(self._find_line(found)))

    def close(self) -> None:
        if self._candidate:
            self._candidate[1].cancel()

    def _follow(self, straggler: StragglerReport, now: Suspect | None) -> None:
        if now and now.lasts:
            self.straggler, self._recovered = replace(straggler, slowdown=now.slowdown), None
        elif now and self._recovered in (None, now.measured.time):
            self._recovered = now.measured.time
        else:
            self.straggler = self._recovered = None

    def _name(self, found: Suspect, line: str) -> None:
        pod, _ = self._epoch.member_of(found.rank)
        self.straggler = StragglerReport(
            found.rank, pod.name, pod.node, found.slowdown, time.time(), line
        )
        self._recovered = None

    async def _find_line(self, found: Suspect) -> str:
        least, most = _SAMPLE_SECONDS
        seconds = min(max(2 * found.measured.step, least), most)
        samples = (
            self._epoch.member_of(rank)[1].agent.sample(rank, seconds)
            for rank in (found.rank, found.peer)
        )
        with contextlib.suppress(ActorCallError):
            own, peers = await asyncio.gather(*samples)
            return stragglers.slow_line(own, peers, found.slowdown)
        return ""
