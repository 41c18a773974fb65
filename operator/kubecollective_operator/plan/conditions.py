"""The condition types of a group, and the only functions that change its conditions.

The four `STEPS` become true in order, and `Ready` after them. `Reconciling` and `Stalled` follow
kstatus: each is present only while it is true, and never both.
"""

from __future__ import annotations

from typing import Any

from kubecollective.api import Condition, GroupStatus
from kubecollective_operator.model.observation import Cause
from kubecollective_operator.model.timestamps import seconds, timestamp
from kubecollective_worker.contracts.protocol import MAX_MESSAGE

PROVISIONED = "Provisioned"
RANKS_ASSIGNED = "RanksAssigned"
RENDEZVOUS_COMPLETE = "RendezvousComplete"
INITIALIZED = "Initialized"
READY = "Ready"
SUCCEEDED = "Succeeded"
ADMITTED = "Admitted"
SUSPENDED = "Suspended"
WRONG_WORLD = "WrongWorld"
PACKAGES_INSTALLED = "PackagesInstalled"
TORN_DOWN = "TornDown"
RECONCILING = "Reconciling"
STALLED = "Stalled"

STEPS = (PROVISIONED, RANKS_ASSIGNED, RENDEZVOUS_COMPLETE, INITIALIZED)
_ORDER = (
    ADMITTED,
    *STEPS,
    READY,
    SUCCEEDED,
    WRONG_WORLD,
    PACKAGES_INSTALLED,
    SUSPENDED,
    TORN_DOWN,
    RECONCILING,
    STALLED,
)


def update(status: GroupStatus, **fields: Any) -> GroupStatus:
    """Return a copy of the status with these fields changed."""
    return status.model_copy(update=fields)


def put(status: GroupStatus, kind: str, true: bool, cause: Cause, now: float) -> GroupStatus:
    """Set a condition. `lastTransitionTime` changes only if the condition's status does."""
    value, before = str(true), status.condition(kind)
    transition_time = (
        before.last_transition_time if before and before.status == value else timestamp(now)
    )
    condition = Condition(
        type=kind,
        status=value,
        reason=cause.reason,
        message=cause.message[:MAX_MESSAGE],
        last_transition_time=transition_time,
    )
    by_type = {found.type: found for found in (*status.conditions, condition)}
    return update(status, conditions=[by_type[name] for name in _ORDER if name in by_type])


def without(status: GroupStatus, *kinds: str) -> GroupStatus:
    return update(status, conditions=[c for c in status.conditions if c.type not in kinds])


def set_observed_generation(status: GroupStatus, generation: int) -> GroupStatus:
    conditions = [
        c.model_copy(update={"observed_generation": generation}) for c in status.conditions
    ]
    return update(status, observed_generation=generation, conditions=conditions)


def is_true(status: GroupStatus, kind: str) -> bool:
    found = status.condition(kind)
    return found is not None and found.status == "True"


def last_transition(status: GroupStatus, kind: str) -> float:
    """Return a condition's `lastTransitionTime` as Unix time, or 0 if it is absent."""
    found = status.condition(kind)
    return seconds(found.last_transition_time if found else None)


def tearing_down(status: GroupStatus) -> bool:
    """Whether a teardown has started and not finished."""
    return status.condition(TORN_DOWN) is not None and not is_true(status, TORN_DOWN)


def not_ready(status: GroupStatus, cause: Cause, now: float, stalled: bool = False) -> GroupStatus:
    """Set `Ready` to false, and either `Reconciling` or, if a person must act, `Stalled`."""
    status = put(status, READY, False, cause, now)
    status = without(status, RECONCILING if stalled else STALLED)
    return put(status, STALLED if stalled else RECONCILING, True, cause, now)


def ready(status: GroupStatus, cause: Cause, now: float) -> GroupStatus:
    return put(without(status, RECONCILING, STALLED), READY, True, cause, now)


def fail(status: GroupStatus, cause: Cause, now: float, is_job: bool) -> GroupStatus:
    """Set the final phase Failed."""
    status = not_ready(status, cause, now, stalled=True)
    if is_job:
        status = put(status, SUCCEEDED, False, cause, now)
    return update(status, phase="Failed", ready_ranks=0, completion_time=timestamp(now))


def reset_steps(status: GroupStatus, cause: Cause, now: float) -> GroupStatus:
    """Set all `STEPS` to false, and clear the ready ranks and the links."""
    for step in STEPS:
        status = put(status, step, False, cause, now)
    return update(status, ready_ranks=0, links=[])
