"""Decides which Kubernetes Events to emit for a change of status.

Events are emitted only after the change is stored, so none is emitted twice.
"""

from __future__ import annotations

from dataclasses import dataclass

from kubecollective.api import GroupStatus, Progress
from kubecollective_operator.model.timestamps import timestamp
from kubecollective_operator.plan import conditions
from kubecollective_worker.contracts.packages import INSTALL_FAILED
from kubecollective_worker.contracts.protocol import MAX_RECOVERIES, Report
from kubecollective_worker.contracts.text import plain

#: Reasons for `Ready=False` that are normal progress. Any other gives a Warning.
_NORMAL_REASONS = {
    "CreatingCluster",
    "WaitingForPods",
    "StartingRanks",
    "InstallingPackages",
    "Verifying",
    "Launching",
    "SpecChanged",
    "Deleted",
    "Queued",
    "Suspending",
    "FormingLinks",
    "WaitingForLastAttempt",
}
_WARNING_CONDITIONS = {conditions.STALLED, conditions.WRONG_WORLD}
#: What a user has asked for, or what follows from a failure that has a Warning of its own.
_NORMAL_RECOVERIES = {"Reset", "Resized", "SpareUsed", "RanksMoved"}


@dataclass(frozen=True)
class StatusEvent:
    reason: str
    message: str
    warning: bool = False


def events_for(
    before: GroupStatus, after: GroupStatus, report: Report | None = None
) -> list[StatusEvent]:
    events = _recovery_events(before, after, report) if report else []
    failure, previous = after.last_failure, before.last_failure
    if failure and (
        not previous or (previous.time, previous.reason) != (failure.time, failure.reason)
    ):
        events.append(StatusEvent(failure.reason, failure.message, warning=True))
    events += _training_events(before, after)
    for new in after.conditions:
        old = before.condition(new.type)
        status_changed = old is None or old.status != new.status
        changed = status_changed or (old is not None and old.reason != new.reason)
        reported = failure is not None and failure.reason == new.reason
        if new.status == "True" and status_changed and new.type != conditions.RECONCILING:
            events.append(StatusEvent(new.type, new.message, new.type in _WARNING_CONDITIONS))
        elif changed and new.reason == INSTALL_FAILED:
            if new.type == conditions.PACKAGES_INSTALLED:  # Ready may repeat it.
                events.append(StatusEvent(new.reason, new.message, warning=True))
        elif new.status == "False" and changed and new.type == conditions.TORN_DOWN:
            events.append(StatusEvent(new.reason, new.message))
        elif new.status == "False" and changed and new.type == conditions.READY and not reported:
            events.append(StatusEvent(new.reason, new.message, new.reason not in _NORMAL_REASONS))
    return events


def _training_events(before: GroupStatus, after: GroupStatus) -> list[StatusEvent]:
    old, new = before.progress or Progress(), after.progress or Progress()
    # A straggler or a stall also goes when its attempt does, and that has an Event of its own.
    goes_on = after.phase == "Ready" and after.epoch == before.epoch
    events = []
    if new.straggler and not (old.straggler and old.straggler.since == new.straggler.since):
        events.append(StatusEvent("Straggler", new.straggler.describe(), warning=True))
    elif old.straggler and not new.straggler and goes_on:
        message = f"The others no longer wait for rank {old.straggler.rank}."
        events.append(StatusEvent("StragglerEnded", message))
    if new.stall and not (old.stall and old.stall.since == new.stall.since):
        events.append(StatusEvent("Stall", new.stall.message, warning=True))
    elif old.stall and not new.stall and goes_on:
        events.append(StatusEvent("StallEnded", "The job makes progress again."))
    return events


def _recovery_events(before: GroupStatus, after: GroupStatus, report: Report) -> list[StatusEvent]:
    """Return an Event for each new recovery, except a failure that has one as `lastFailure`."""
    recorded = before.coordinator
    if recorded is None or recorded.instance != report.instance:
        return []
    new = [recovery for recovery in report.recoveries if recovery.number > recorded.recoveries]
    events = []
    if new and (missed := new[0].number - recorded.recoveries - 1):
        message = f"{missed} recoveries have no Event. The coordinator's log has their causes."
        events.append(StatusEvent("RecoveriesMissed", message, warning=True))
    # The report's own last failure is left out of the status if it only follows from a deletion.
    told = {status.last_failure.time for status in (before, after) if status.last_failure}
    if report.last_failure:
        told.add(timestamp(report.last_failure.time, "milliseconds"))
    return events + [
        StatusEvent(each.reason, plain(each.message), each.reason not in _NORMAL_RECOVERIES)
        for each in new[-MAX_RECOVERIES:]
        if timestamp(each.time, "milliseconds") not in told
    ]
