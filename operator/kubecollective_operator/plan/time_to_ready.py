"""Computes, for the metrics, how long a group took to become Ready or to recover."""

from __future__ import annotations

from dataclasses import dataclass

from kubecollective.api import GroupStatus
from kubecollective_operator.model.timestamps import seconds
from kubecollective_operator.plan import conditions

#: The coordinator timestamps a failure up to this long before the operator sets `Ready=False`.
_FAILURE_LEAD_SECONDS = 60


@dataclass(frozen=True)
class BecameReady:
    """A new, changed or resumed group became Ready, after this many seconds."""

    seconds: float


@dataclass(frozen=True)
class Recovered:
    """A group became Ready again, this many seconds after a failure with this reason."""

    reason: str
    seconds: float


def ready_transition(
    before: GroupStatus, after: GroupStatus, now: float
) -> BecameReady | Recovered | None:
    """Return what to record for a change of status, or None if the group did not become Ready."""
    previous = before.condition(conditions.READY)
    if previous is None or not conditions.is_true(after, conditions.READY):
        return None
    unready_since = conditions.last_transition(before, conditions.READY)
    failure = after.last_failure
    failure_time = seconds(failure.time) if failure else 0.0
    if previous.status == "True":  # A quick recovery can happen between two reconciles.
        previous_failure_time = seconds(before.last_failure.time) if before.last_failure else 0.0
        if failure and failure_time != previous_failure_time:
            return Recovered(failure.reason, max(0.0, now - failure_time))
        return None
    if before.phase != "Recovering":
        return BecameReady(max(0.0, now - unready_since))
    if failure and failure_time > unready_since - _FAILURE_LEAD_SECONDS:
        # The condition's time is in whole seconds, and `lastFailure` is only the latest failure.
        began = failure_time if failure_time < unready_since + 1 else unready_since
        return Recovered(failure.reason, max(0.0, now - began))
    return Recovered("NoFailure", max(0.0, now - unready_since))
