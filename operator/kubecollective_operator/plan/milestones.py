"""What a change of status means for the metrics: a group that got ready, or one that recovered."""

from __future__ import annotations

from dataclasses import dataclass

from kubecollective.api import GroupStatus
from kubecollective_operator.model.timestamps import seconds
from kubecollective_operator.plan import conditions

#: A rank's failure is dated by its coordinator, a little before the group is seen to be unready.
_NOTICE_SECONDS = 60


@dataclass(frozen=True)
class Formed:
    seconds: float


@dataclass(frozen=True)
class Recovered:
    reason: str
    seconds: float


def milestone(before: GroupStatus, after: GroupStatus, now: float) -> Formed | Recovered | None:
    was = before.condition(conditions.READY)
    if was is None or not conditions.is_true(after, conditions.READY):
        return None
    failure, unready_since = after.last_failure, conditions.since(before, conditions.READY)
    failed = seconds(failure.time) if failure else 0.0
    if was.status == "True":  # A quick recovery can fit between two looks.
        earlier = seconds(before.last_failure.time) if before.last_failure else 0.0
        if failure and failed != earlier:
            return Recovered(failure.reason, max(0.0, now - failed))
        return None
    if before.phase != "Recovering":
        return Formed(max(0.0, now - unready_since))
    if failure and failed > unready_since - _NOTICE_SECONDS:
        # The condition's time is in whole seconds, and the failure's is the latest one's.
        began = failed if failed < unready_since + 1 else unready_since
        return Recovered(failure.reason, max(0.0, now - began))
    return Recovered("NoFailure", max(0.0, now - unready_since))
