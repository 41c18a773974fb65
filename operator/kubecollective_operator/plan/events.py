"""Decides which Kubernetes Events to emit for a change of status.

Events are emitted only after the change is stored, so none is emitted twice.
"""

from __future__ import annotations

from dataclasses import dataclass

from kubecollective.api import GroupStatus
from kubecollective_operator.plan import conditions

#: Reasons for `Ready=False` that are normal progress. Any other gives a Warning.
_NORMAL_REASONS = {
    "CreatingCluster",
    "WaitingForPods",
    "StartingRanks",
    "Verifying",
    "Launching",
    "SpecChanged",
    "Deleted",
    "Queued",
    "Suspending",
    "FormingLinks",
}


@dataclass(frozen=True)
class StatusEvent:
    reason: str
    message: str
    warning: bool = False


def events_for(before: GroupStatus, after: GroupStatus) -> list[StatusEvent]:
    events = []
    failure, previous = after.last_failure, before.last_failure
    if failure and (
        not previous or (previous.time, previous.reason) != (failure.time, failure.reason)
    ):
        events.append(StatusEvent(failure.reason, failure.message, warning=True))
    for new in after.conditions:
        old = before.condition(new.type)
        status_changed = old is None or old.status != new.status
        changed = status_changed or (old is not None and old.reason != new.reason)
        reported = failure is not None and failure.reason == new.reason
        if new.status == "True" and status_changed and new.type != conditions.RECONCILING:
            events.append(StatusEvent(new.type, new.message, new.type == conditions.STALLED))
        elif new.status == "False" and changed and new.type == conditions.TORN_DOWN:
            events.append(StatusEvent(new.reason, new.message))
        elif new.status == "False" and changed and new.type == conditions.READY and not reported:
            events.append(StatusEvent(new.reason, new.message, new.reason not in _NORMAL_REASONS))
    return events
