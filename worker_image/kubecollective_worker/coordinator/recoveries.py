"""Keeps the cause of every re-formation and of every replaced process, for Events and clients."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kubecollective_worker.contracts import lease
from kubecollective_worker.contracts.protocol import (
    MAX_FAILURES,
    MAX_MESSAGE,
    MAX_RECOVERIES,
    FailureReport,
    RecoveryReport,
)
from kubecollective_worker.contracts.ranks import name_ranks
from kubecollective_worker.coordinator.container_actors import RankProcess
from kubecollective_worker.coordinator.epoch import Epoch

_log = logging.getLogger(__name__)


class Recoveries:
    """The latest recoveries of all roles and links."""

    def __init__(self) -> None:
        self.latest: tuple[RecoveryReport, ...] = ()
        self.failures: tuple[FailureReport, ...] = ()

    def add_failure(self, role: str, failure: FailureReport) -> None:
        self.add(role, failure.reason, failure.message, failure.time)
        self.failures = (*self.failures, replace(failure, log_tail=""))[-MAX_FAILURES:]

    def add(self, role: str, reason: str, message: str, when: float = 0.0) -> None:
        _log.warning("%s: %s", reason, message)
        number = self.latest[-1].number + 1 if self.latest else 1
        new = RecoveryReport(number, role, reason, message[:MAX_MESSAGE], when or time.time())
        self.latest = (*self.latest, new)[-MAX_RECOVERIES:]


class RoleCauses:
    """Why one role last formed again, and why its processes were last replaced."""

    def __init__(self, role: str, recoveries: Recoveries, replaces_all: bool) -> None:
        #: Both are clauses with no full stop, as in `Formation`.
        self.cause = self.state_cause = ""
        self._role, self._recoveries, self._replaces_all = role, recoveries, replaces_all
        #: The reason and the clause for the end of the present epoch, should nothing have failed.
        self._expected: tuple[str, str] | None = None
        self._requested = False
        #: Each rank's process when they were last prepared.
        self._processes: Sequence[RankProcess] = ()
        #: Since then: the ranks whose loss a recorded cause accounts for, and that cause.
        self._explained: dict[int, str] = {}

    @property
    def is_requested(self) -> bool:
        """Whether the present epoch ends on purpose."""
        return self._requested

    def requested(self, reason: str, clause: str) -> None:
        """The epoch ends on purpose, for something that may replace every process."""
        self._recoveries.add(self._role, reason, f"Role {self._role} forms again: {clause}")
        self.cause, self._requested = clause, True
        self._explained = dict.fromkeys(range(len(self._processes)), clause)

    def abandoned(self, clause: str) -> None:
        """A call has left the communicator unfit for the next one."""
        self._expected = ("CallFailed", clause or "a call left its ranks out of step")

    def epoch_began(self, before: Epoch | None, epoch: Epoch) -> None:
        """Record a change of members that followed from a failure."""
        if before and epoch.role.chooses_members and not self._requested:
            for reason, clause in _changes_of_members(before, epoch):
                self._recoveries.add(self._role, reason, f"Role {self._role}: {clause}")
                if reason != "SpareUsed":
                    others = dict.fromkeys(range(len(self._processes)), clause)
                    self._explained = others | self._explained
        self._expected, self._requested = None, False

    def epoch_ended(self, epoch: Epoch, failure: FailureReport | None) -> None:
        """Record why an epoch is over, unless the user asked for that."""
        if failure:
            self._recoveries.add_failure(self._role, failure)
            self.cause = failure.message.removesuffix(".")
        elif not self._requested:
            reason, self.cause = self._expected or _cause_without_failure(epoch)
            self._recoveries.add(self._role, reason, f"Role {self._role} forms again: {self.cause}")
        for info in epoch.rank_infos:
            pod = epoch.members[info.pod_index][0].name
            if self._replaces_all or (failure and _blames(failure, info.rank, pod)):
                self._explained.setdefault(info.rank, self.cause)

    def prepared(self, epoch: Epoch) -> None:
        """Record each process that was replaced for another cause than those recorded."""
        processes = [epoch.containers[i.pod_index].ranks[i.local_rank] for i in epoch.rank_infos]
        causes: dict[str, None] = {}
        unexplained: dict[str, list[int]] = {}
        for rank, (old, new) in enumerate(zip(self._processes, processes, strict=False)):
            if old is new:
                continue
            if rank in self._explained and not old.slow:
                causes[self._explained[rank]] = None
            else:
                unexplained.setdefault(old.unfit or "its pod or container ended", []).append(rank)
        for why, ranks in unexplained.items():
            pod = epoch.members[epoch.rank_infos[ranks[0]].pod_index][0]
            where = "" if ranks[1:] else f" in pod {pod.name} on node {pod.node}"
            clause = f"the process of {name_ranks(ranks)}{where} was replaced, because {why}"
            causes[clause] = None
            self._recoveries.add(self._role, "ProcessReplaced", f"Role {self._role}: {clause}")
        if causes:
            self.state_cause = "; ".join(causes)[:MAX_MESSAGE]
        self._processes, self._explained = processes, {}


def describe_resize(before: int, after: int) -> str:
    return f"it went from {before} to {after} pods"


def _changes_of_members(before: Epoch, after: Epoch) -> Iterator[tuple[str, str]]:
    old, new = ([pod for pod, _ in epoch.members] for epoch in (before, after))
    if len(old) != len(new):
        yield "Resized", describe_resize(len(old), len(new))
        return
    were_members = {pod.uid for pod in old}
    for gone, pod in zip(old, new, strict=True):
        if gone.uid != pod.uid:
            ranks = name_ranks(range(pod.first_rank, pod.first_rank + after.role.ranks_per_pod))
            clause = f"pod {pod.name} on node {pod.node} takes {ranks} from pod {gone.name}"
            if pod.uid in were_members:
                yield "RanksMoved", f"{clause}, to see whether a failure follows its node"
            elif after.role.outlives_pods:
                yield "SpareUsed", clause


def _blames(failure: FailureReport, rank: int, pod: str) -> bool:
    return failure.pod == pod if failure.rank is None else failure.rank == rank


def _cause_without_failure(epoch: Epoch) -> tuple[str, str]:
    for pod, container in epoch.members:
        if any(exit.stopped_by_agent for exit in epoch.exits(container)):
            seconds = lease.terms(epoch.role).stop_at
            silence = f"heard nothing from the coordinator for {seconds:g} s"
            return "LeaseExpired", f"pod {pod.name} {silence}, and stopped its ranks"
    return "PodsChanged", "its pods have changed"
