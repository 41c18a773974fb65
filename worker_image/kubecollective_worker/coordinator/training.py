"""What is known of one role's training: live for a client, and now and then for the operator."""

from __future__ import annotations

import asyncio
import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from kubecollective_worker.contracts.progress import CollectiveSeconds, RankProgress
from kubecollective_worker.contracts.protocol import (
    FailureReport,
    ProgressReport,
    StallReport,
    StragglerReport,
)
from kubecollective_worker.coordinator import stragglers
from kubecollective_worker.coordinator.attempts import Attempts
from kubecollective_worker.coordinator.epoch import Epoch
from kubecollective_worker.coordinator.straggler_watch import StragglerWatch

#: The operator writes each new report into the status, so steps alone make one only this often.
REPORT_SECONDS = 60.0
#: A warm role that has made no step for so long has no straggler.
_IDLE_SECONDS = 60.0
_LOOK_SECONDS = 1.0
#: Two of the ranks' measurements, of which the first may still hold profiled steps.
_AFTER_PROFILE_SECONDS = 10.0


class RoleTraining:
    def __init__(self, changed: Callable[[], None]) -> None:
        self.attempts = Attempts(changed)
        self.report: ProgressReport | None = None
        self._changed = changed
        #: The role's epoch, while it is ready.
        self._epoch: Epoch | None = None
        self._watch: StragglerWatch | None = None
        self.stall: StallReport | None = None
        self._reported = -REPORT_SECONDS
        #: Whether a report has told of this epoch's first steps.
        self._settled = False
        self._undisturbed_from = 0.0

    @property
    def straggler(self) -> StragglerReport | None:
        return self._watch.straggler if self._watch else None

    @contextlib.contextmanager
    def profiling(self) -> Iterator[None]:
        """A profile slows its ranks, which must not make them stragglers."""
        self._undisturbed_from = math.inf
        try:
            yield
        finally:
            self._undisturbed_from = asyncio.get_running_loop().time() + _AFTER_PROFILE_SECONDS

    async def follow(self, epoch: Epoch) -> NoReturn:
        """Watch a role that is ready, until this is cancelled."""
        clock = asyncio.get_running_loop().time
        self._epoch, watch = epoch, StragglerWatch(epoch)
        self._watch, self._settled = watch, False
        latest, stepped_at = None, clock()
        try:
            while True:
                await asyncio.sleep(_LOOK_SECONDS)
                ranks = epoch.progress()
                newest = max((rank.steps.time for rank in ranks if rank.steps), default=None)
                if newest != latest:
                    latest, stepped_at = newest, clock()
                idle = not epoch.role.command and clock() - stepped_at > _IDLE_SECONDS
                after_prompt = epoch.prompt_until + _AFTER_PROFILE_SECONDS
                if clock() >= max(self._undisturbed_from, after_prompt):
                    watch.update({} if idle else _measured(ranks))
                if self._is_due(epoch, ranks):
                    self._publish(epoch, ranks)
        finally:
            watch.close()

    def epoch_ended(self, epoch: Epoch, outcome: str, failure: FailureReport | None) -> None:
        self._epoch = self._watch = self.stall = None
        self.attempts.end(epoch, outcome, failure)
        if (last := summarize(epoch.progress())).step is not None:
            self.report = last
        elif self.report:
            self.report = replace(self.report, straggler=None, stall=None)

    def set_stall(self, stall: StallReport | None) -> None:
        if self._epoch and stall != self.stall:
            self.stall = stall
            self._publish(self._epoch, self._epoch.progress())

    def live(self, epoch: Epoch) -> list[dict[str, Any]]:
        """Each rank as a client's `RankProgress`, in JSON."""
        ranks = {rank.rank: rank for rank in epoch.progress()}
        waiting = stragglers.waiting_seconds(_measured(list(ranks.values())))
        straggler = self.straggler.rank if self.straggler else None
        rows = []
        for rank in range(len(epoch.rank_infos)):
            pod, _ = epoch.member_of(rank)
            row: dict[str, Any] = {"rank": rank, "pod": pod.name, "node": pod.node}
            if found := ranks.get(rank):
                row["memory"] = found.memory or None
            if found and (steps := found.steps):
                row |= {
                    "step": steps.step,
                    "step_seconds": steps.step_seconds or None,
                    "waiting_seconds": waiting.get(rank),
                    "seconds_since_step": max(time.time() - steps.time, 0.0),
                    "gpu_memory": steps.gpu_memory or None,
                    "straggler": rank == straggler,
                }
            rows.append(row)
        return rows

    def _is_due(self, epoch: Epoch, ranks: Sequence[RankProgress]) -> bool:
        assert self._watch
        known, straggler = self.report and self.report.straggler, self._watch.straggler
        if (known and known.rank) != (straggler and straggler.rank):
            return True
        counted = [rank.steps for rank in ranks if rank.steps]
        if not counted:
            return False
        overdue = asyncio.get_running_loop().time() - self._reported >= REPORT_SECONDS
        if not epoch.role.command:
            step = max(steps.step for steps in counted)
            return overdue and not (self.report and self.report.step == step)
        # An attempt's first steps settle what the failure before it has cost.
        if not self._settled and any(steps.step - steps.resumed_at > 2 for steps in counted):
            self._settled = True
            return True
        return overdue and self._settled

    def _publish(self, epoch: Epoch, ranks: Sequence[RankProgress]) -> None:
        if epoch.role.command:
            self.attempts.record_steps(epoch.number, ranks)
        self.report = replace(summarize(ranks), straggler=self.straggler, stall=self.stall)
        self._reported = asyncio.get_running_loop().time()
        self._changed()


def summarize(ranks: Sequence[RankProgress]) -> ProgressReport:
    counted = [rank.steps for rank in ranks if rank.steps]
    step_times = [steps.step_seconds for steps in counted if steps.step_seconds]
    measured = _measured(ranks)
    waits = [
        wait / measured[rank].step
        for rank, wait in stragglers.waiting_seconds(measured).items()
        if measured[rank].step
    ]
    return ProgressReport(
        time=time.time(),
        step=max((steps.step for steps in counted), default=None),
        step_seconds=statistics.median(step_times or [0.0]),
        waiting=min(statistics.median_high(waits), 1.0) if waits else None,
        memory=max((rank.memory for rank in ranks), default=0),
        gpu_memory=max((steps.gpu_memory for steps in counted), default=0),
        snapshot_step=max((steps.snapshot_step for steps in counted), default=0) or None,
    )


def _measured(ranks: Sequence[RankProgress]) -> dict[int, CollectiveSeconds]:
    return {r.rank: r.steps.collectives for r in ranks if r.steps and r.steps.collectives}
