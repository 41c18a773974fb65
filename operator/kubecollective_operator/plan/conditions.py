"""The conditions of a group, and the only functions that change them.

The four steps turn true in their order, and `Ready` after them. `Reconciling` and `Stalled` are
for kstatus: each is present only while true, and never both.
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
TORN_DOWN = "TornDown"
RECONCILING = "Reconciling"
STALLED = "Stalled"

STEPS = (PROVISIONED, RANKS_ASSIGNED, RENDEZVOUS_COMPLETE, INITIALIZED)
_ORDER = (ADMITTED, *STEPS, READY, SUCCEEDED, SUSPENDED, TORN_DOWN, RECONCILING, STALLED)


def update(status: GroupStatus, **fields: Any) -> GroupStatus:
    return status.model_copy(update=fields)


def put(status: GroupStatus, kind: str, true: bool, cause: Cause, now: float) -> GroupStatus:
    """Set a condition. Its time moves only when its truth does."""
    truth, before = str(true), status.condition(kind)
    moved = before.last_transition_time if before and before.status == truth else timestamp(now)
    condition = Condition(
        type=kind,
        status=truth,
        reason=cause.reason,
        message=cause.message[:MAX_MESSAGE],
        last_transition_time=moved,
    )
    by_type = {found.type: found for found in (*status.conditions, condition)}
    return update(status, conditions=[by_type[name] for name in _ORDER if name in by_type])


def without(status: GroupStatus, *kinds: str) -> GroupStatus:
    return update(status, conditions=[c for c in status.conditions if c.type not in kinds])


def stamp(status: GroupStatus, generation: int) -> GroupStatus:
    stamped = [c.model_copy(update={"observed_generation": generation}) for c in status.conditions]
    return update(status, observed_generation=generation, conditions=stamped)


def is_true(status: GroupStatus, kind: str) -> bool:
    found = status.condition(kind)
    return found is not None and found.status == "True"


def since(status: GroupStatus, kind: str) -> float:
    found = status.condition(kind)
    return seconds(found.last_transition_time if found else None)


def tearing_down(status: GroupStatus) -> bool:
    return status.condition(TORN_DOWN) is not None and not is_true(status, TORN_DOWN)


def not_ready(status: GroupStatus, cause: Cause, now: float, stalled: bool = False) -> GroupStatus:
    """`Ready` is false, and the operator either works on it or waits for somebody's help."""
    status = put(status, READY, False, cause, now)
    status = without(status, RECONCILING if stalled else STALLED)
    return put(status, STALLED if stalled else RECONCILING, True, cause, now)


def ready(status: GroupStatus, cause: Cause, now: float) -> GroupStatus:
    return put(without(status, RECONCILING, STALLED), READY, True, cause, now)


def steps_undone(status: GroupStatus, cause: Cause, now: float) -> GroupStatus:
    for step in STEPS:
        status = put(status, step, False, cause, now)
    return update(status, ready_ranks=0, links=[])
