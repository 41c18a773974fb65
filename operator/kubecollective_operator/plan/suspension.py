"""Groups that hold no pods for a while: suspended by their spec, idle, or waiting in a queue."""

from __future__ import annotations

from dataclasses import replace

from kubecollective.api import WAKE_ANNOTATION, GroupStatus
from kubecollective_operator.model.observation import Cause, Observation
from kubecollective_operator.plan import conditions, lifecycle, teardown
from kubecollective_operator.plan.actions import Plan, Shield

_REQUESTED = Cause("Requested", "spec.suspend is true.")
_IDLE = Cause("Idle", "No call came for idleSuspendSeconds. The next client brings the group back.")
_QUEUE_POLL_SECONDS = 15.0


def cause(seen: Observation, status: GroupStatus) -> Cause | None:
    """Why the group should hold no pods now."""
    spec, suspended = seen.group.spec, status.condition(conditions.SUSPENDED)
    if spec.suspend:
        return _REQUESTED
    if suspended:
        woken = seen.group.metadata.annotations.get(WAKE_ANNOTATION)
        asleep = spec.idle_suspend_seconds and woken != suspended.last_transition_time
        return _IDLE if suspended.reason == _IDLE.reason and asleep else None
    report, known = seen.contact.report, status.coordinator
    idle = report and known and report.idle and report.instance == known.instance
    return _IDLE if idle and not conditions.tearing_down(status) else None


def suspend(seen: Observation, status: GroupStatus, why: Cause) -> Plan:
    status = conditions.put(status, conditions.SUSPENDED, True, why, seen.now)
    status = conditions.without(status, conditions.ADMITTED)
    if lifecycle.has_children(seen):
        status = conditions.not_ready(status, Cause("Suspending", why.message), seen.now)
        return teardown.tear_down(seen, conditions.update(status, phase="Terminating"))
    plan = teardown.tear_down(seen, conditions.update(status, phase="Suspended", workers=[]))
    # kstatus reads `Ready=False` as work in progress, and would wait for ever.
    at_rest = (conditions.READY, conditions.RECONCILING, conditions.STALLED)
    return replace(plan, status=conditions.without(plan.status, *at_rest))


def is_queued(seen: Observation) -> bool:
    return seen.cluster is not None and seen.cluster.suspended and lifecycle.owns_cluster(seen)


def wait_in_queue(seen: Observation, status: GroupStatus) -> Plan:
    """No deadline runs here, and pods that a preemption takes away are no failure."""
    assert seen.cluster
    queue = f"the queue {seen.cluster.queue}" if seen.cluster.queue else "its queue"
    why = Cause("Queued", f"Waiting to be admitted by {queue}. {seen.queue_message}".strip())
    status = conditions.put(status, conditions.ADMITTED, False, why, seen.now)
    status = conditions.steps_undone(lifecycle.without_coordinator(status), why, seen.now)
    status = conditions.not_ready(status, why, seen.now)
    status = conditions.update(status, phase="Pending", ray_cluster=seen.cluster.name, workers=[])
    unshield = (Shield(seen.cluster, False),) if seen.has_budget else ()
    return Plan(status, unshield, _QUEUE_POLL_SECONDS if seen.queue_message else 2.0)


def admitted(seen: Observation, status: GroupStatus) -> GroupStatus:
    if status.condition(conditions.ADMITTED) is None:
        return status
    why = Cause("Admitted", "The queue has admitted the group.")
    return conditions.put(status, conditions.ADMITTED, True, why, seen.now)
