"""Plans for groups that have no pods for a while: suspended, idle, or waiting in a queue."""

from __future__ import annotations

from dataclasses import replace

from kubecollective.api import WAKE_ANNOTATION, GroupStatus
from kubecollective_operator.model.observation import Cause, Observation
from kubecollective_operator.plan import conditions, fencing, lifecycle, pod_removal, teardown
from kubecollective_operator.plan.actions import Plan, RemovePod

_REQUESTED = Cause("Requested", "spec.suspend is true.")
_IDLE = Cause("Idle", "No call came for idleSuspendSeconds. The next client brings the group back.")
_QUEUE_POLL_SECONDS = 15.0


def cause(observed: Observation, status: GroupStatus) -> Cause | None:
    """Return why the group should be suspended now, or None if it should run."""
    spec, suspended = observed.group.spec, status.condition(conditions.SUSPENDED)
    if spec.suspend:
        return _REQUESTED
    if suspended:
        wake_annotation = observed.group.metadata.annotations.get(WAKE_ANNOTATION)
        still_idle = spec.idle_suspend_seconds and wake_annotation != suspended.last_transition_time
        return _IDLE if suspended.reason == _IDLE.reason and still_idle else None
    report, recorded = observed.connection.report, status.coordinator
    idle = report and recorded and report.idle and report.instance == recorded.instance
    return _IDLE if idle and not conditions.tearing_down(status) else None


def suspend(observed: Observation, status: GroupStatus, why: Cause) -> Plan:
    status = conditions.put(status, conditions.SUSPENDED, True, why, observed.now)
    status = conditions.update(conditions.without(status, conditions.ADMITTED), start_time=None)
    if lifecycle.has_children(observed):
        status = conditions.not_ready(status, Cause("Suspending", why.message), observed.now)
        return teardown.tear_down(observed, conditions.update(status, phase="Terminating"))
    status = _without_pods(observed, status)
    plan = teardown.tear_down(observed, conditions.update(status, phase="Suspended"))
    # kstatus reads `Ready=False` as work in progress, and would wait for ever.
    progress_conditions = (conditions.READY, conditions.RECONCILING, conditions.STALLED)
    return replace(plan, status=conditions.without(plan.status, *progress_conditions))


def is_queued(observed: Observation) -> bool:
    cluster = observed.cluster
    return cluster is not None and cluster.suspended and lifecycle.owns_cluster(observed)


def wait_in_queue(observed: Observation, status: GroupStatus) -> Plan:
    """Plan for a group that is not admitted. No deadline runs, and a preemption is no failure."""
    assert observed.cluster
    queue = f"the queue {observed.cluster.queue}" if observed.cluster.queue else "its queue"
    why = Cause("Queued", f"Waiting to be admitted by {queue}. {observed.queue_message}".strip())
    status = conditions.put(status, conditions.ADMITTED, False, why, observed.now)
    status = conditions.reset_steps(lifecycle.without_coordinator(status), why, observed.now)
    status = conditions.not_ready(status, why, observed.now)
    status = conditions.update(
        status, phase="Pending", ray_cluster=observed.cluster.name, start_time=None
    )
    if not observed.pods:
        status = _without_pods(observed, status)
    stuck = (RemovePod(pod) for pod in observed.pods if pod_removal.is_stuck(observed, pod))
    actions = (*teardown.remove_disruption_budget(observed), *stuck)
    return Plan(status, actions, _QUEUE_POLL_SECONDS if observed.queue_message else 2.0)


def mark_admitted(observed: Observation, status: GroupStatus) -> GroupStatus:
    if status.condition(conditions.ADMITTED) is None:
        return status
    why = Cause("Admitted", "The queue has admitted the group.")
    return conditions.put(status, conditions.ADMITTED, True, why, observed.now)


def _without_pods(observed: Observation, status: GroupStatus) -> GroupStatus:
    status = fencing.set_workers(observed, status, [])
    return conditions.update(status, world_size=observed.group.spec.world_size)
