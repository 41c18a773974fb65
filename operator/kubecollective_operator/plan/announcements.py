"""The Events that a change of status is worth. Each follows a stored change, so none repeats."""

from __future__ import annotations

from dataclasses import dataclass

from kubecollective.api import GroupStatus
from kubecollective_operator.plan import conditions

#: The reasons of a group that is not ready, but on its way.
_ORDINARY = {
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
class Announcement:
    reason: str
    message: str
    warning: bool = False


def announcements(before: GroupStatus, after: GroupStatus) -> list[Announcement]:
    found = []
    failure, earlier = after.last_failure, before.last_failure
    if failure and (
        not earlier or (earlier.time, earlier.reason) != (failure.time, failure.reason)
    ):
        found.append(Announcement(failure.reason, failure.message, warning=True))
    for new in after.conditions:
        old = before.condition(new.type)
        turned = old is None or old.status != new.status
        reworded = turned or (old is not None and old.reason != new.reason)
        told = failure is not None and failure.reason == new.reason
        if new.status == "True" and turned and new.type != conditions.RECONCILING:
            found.append(Announcement(new.type, new.message, new.type == conditions.STALLED))
        elif new.status == "False" and reworded and new.type == conditions.TORN_DOWN:
            found.append(Announcement(new.reason, new.message))
        elif new.status == "False" and reworded and new.type == conditions.READY and not told:
            found.append(Announcement(new.reason, new.message, new.reason not in _ORDINARY))
    return found
