"""Plans the graceful removal of a group's pods, within a job's stop time plus `teardownSeconds`.

The coordinator gets the stop time and two thirds of `teardownSeconds` to stop the ranks and destroy
the communicators. Then the RayCluster is deleted. Pods that are still there at the deadline are
force-deleted, unless a job would run on in them.
"""

from __future__ import annotations

from dataclasses import replace

from kubecollective.api import GroupStatus
from kubecollective_operator.model import names
from kubecollective_operator.model.observation import Cause, Observation, ObservedPod
from kubecollective_operator.model.timestamps import seconds
from kubecollective_operator.plan import (
    conditions,
    desired_state,
    fencing,
    lifecycle,
    pod_removal,
    saving_logs,
)
from kubecollective_operator.plan.actions import (
    Action,
    DeleteCluster,
    Plan,
    RemoveFinalizer,
    RemovePod,
    SendDesiredState,
    SetDisruptionBudget,
)
from kubecollective_worker.contracts.protocol import Step

_DELETED = Cause("Deleted", "The group is being deleted.")
_DESTROYING = Cause("DestroyingCommunicators", "Destroying the communicators and ending the ranks.")
_REMOVING = Cause("RemovingCluster", "Removing the RayCluster.")
_WAITING = Cause("StoppingPods", "Waiting for the pods to stop.")
_DONE = Cause("TornDown", "The communicators are destroyed and the pods are gone.")
#: Taken off the deadline, to leave time for the forced deletion itself.
_MARGIN_SECONDS = 1.0
_POLL_SECONDS = 1.0


def for_deletion(observed: Observation, status: GroupStatus) -> Plan:
    """Tear down a deleted group, and then remove its finalizer."""
    status = conditions.not_ready(status, _DELETED, observed.now)
    plan = tear_down(observed, conditions.update(status, phase="Terminating"))
    return plan if lifecycle.has_children(observed) else replace(plan, actions=(RemoveFinalizer(),))


def for_replacement(observed: Observation, status: GroupStatus) -> Plan:
    """Tear down an outdated or broken RayCluster, so that a later plan creates a new one."""
    blocked = fencing.out_of_reach(observed, status)
    if status.spec_hash != names.spec_hash(observed.group.spec):
        cause = Cause("SpecChanged", "The spec changed, so the group is being replaced whole.")
        status = conditions.without(status, conditions.SUCCEEDED, conditions.SUSPENDED)
        # Clear the hash, so the group is restarted even if the spec is changed back meanwhile.
        status = conditions.update(status, phase="Provisioning", spec_hash=None)
        status = conditions.not_ready(status, blocked or cause, observed.now, stalled=bool(blocked))
    elif blocked or status.phase in ("Initializing", "Ready", "Terminating"):
        cause = Cause("ReplacingCluster", "The RayCluster is gone or out of date, and is replaced.")
        status = lifecycle.mark_not_ready(observed, status, blocked or cause, "Provisioning")
    return tear_down(observed, status)


def after_finishing(observed: Observation, status: GroupStatus) -> Plan:
    """Tear down a group that succeeded or failed, after `releaseAfterFinishedSeconds`."""
    release = seconds(status.completion_time) + observed.group.spec.release_after_finished_seconds
    if observed.now >= release or status.condition(conditions.TORN_DOWN):
        return tear_down(observed, status)
    actions = remove_disruption_budget(observed)
    if status.phase == "Failed" and _runs_on(observed):
        actions += _stop_ranks(observed)
    return Plan(status, actions, requeue_after=release - observed.now)


def remove_disruption_budget(observed: Observation) -> tuple[Action, ...]:
    if observed.cluster and observed.has_disruption_budget:
        return (SetDisruptionBudget(observed.cluster, present=False),)
    return ()


def tear_down(observed: Observation, status: GroupStatus) -> Plan:
    """Plan the next step of a teardown: stop the ranks, delete the cluster, or force the pods."""
    status = fencing.mark_stopped(observed, conditions.update(status, ready_ranks=0))
    if not lifecycle.has_children(observed):
        status = conditions.reset_steps(lifecycle.without_coordinator(status), _DONE, observed.now)
        return Plan(conditions.put(status, conditions.TORN_DOWN, True, _DONE, observed.now))

    in_progress = conditions.tearing_down(status)
    began = conditions.last_transition(status, conditions.TORN_DOWN) if in_progress else 0
    # A job's time to save begins when it is told to stop, which may be long after its deletion.
    has_job = observed.group.spec.is_job or any(role.job for role in status.workers)
    deleted = 0 if has_job else seconds(observed.group.metadata.deletion_timestamp)
    elapsed = observed.now - min(moment for moment in (began, deleted, observed.now) if moment)
    teardown_seconds = observed.group.spec.timeouts.teardown_seconds - _MARGIN_SECONDS
    allowed = _stop_seconds(observed, status) + teardown_seconds
    cluster = observed.cluster if lifecycle.owns_cluster(observed) else None

    actions: list[Action] = []
    ranks_have_time = elapsed < allowed - teardown_seconds / 3
    busy = _has_ranks(observed, status) or saving_logs.unsaved(observed, status)
    if cluster and not cluster.deleting and ranks_have_time and busy:
        step = _DESTROYING
        actions += _stop_ranks(observed)
    else:
        status = _release_unused_epochs(observed, status)
        step = _REMOVING if cluster and not cluster.deleting else _WAITING
        status = conditions.reset_steps(status, _REMOVING, observed.now)
        if cluster and step is _REMOVING:
            actions.append(DeleteCluster(cluster))
        actions += map(RemovePod, _pods_to_force(observed, status, elapsed, elapsed >= allowed))
    status = conditions.put(status, conditions.TORN_DOWN, False, step, observed.now)
    requeue_after = min(_POLL_SECONDS, allowed - elapsed) if elapsed < allowed else _POLL_SECONDS
    return Plan(status, tuple(actions), requeue_after)


def _stop_seconds(observed: Observation, status: GroupStatus) -> int:
    """Return the longest stop time of the jobs that run, which may be those of an earlier spec."""
    spec = observed.group.spec
    if status.spec_hash == names.spec_hash(spec):
        return spec.longest_stop_seconds
    recorded = (role.stop_seconds or 0 for role in status.workers)
    return max(recorded, default=spec.longest_stop_seconds)


def _stop_ranks(observed: Observation) -> tuple[Action, ...]:
    stop, report = desired_state.for_stopping(observed), observed.connection.report
    return (SendDesiredState(stop),) if stop and report and report.applied != stop.digest else ()


def _runs_on(observed: Observation) -> bool:
    """Whether the coordinator does not know that the group has failed, as after its deadline."""
    report = observed.connection.report
    steps = {role.step for role in (report.roles if report else ())}
    return bool(steps) and Step.FAILED not in steps


def _pods_to_force(
    observed: Observation, status: GroupStatus, elapsed: float, overdue: bool
) -> list[ObservedPod]:
    """Return the pods to force-delete, so that they do not hold up the teardown.

    A job's pods that are cut off with their head stay until the deadline: the head needs that time
    to stop them, once it has lost the job's other pods. If there are no others, they stay for good.
    """
    may_restart = not observed.group.metadata.deletion_timestamp
    if may_restart and fencing.awaits_nodes(observed, status, elapsed):
        return []
    may_run = not overdue or fencing.out_of_reach(observed, status)
    kept = set(fencing.cut_off_pods(observed, status) if may_restart and may_run else ())
    return [p for p in observed.pods if p not in kept and (overdue or _will_not_stop(observed, p))]


def _will_not_stop(observed: Observation, pod: ObservedPod) -> bool:
    """Whether it is stuck, its node is dead, or KubeRay's init container ignores the SIGTERM."""
    stuck = pod_removal.is_stuck(observed, pod)
    return stuck or observed.on_dead_node(pod) or pod.container(names.WAIT_CONTAINER).running


def _has_ranks(observed: Observation, status: GroupStatus) -> bool:
    """Whether a reachable coordinator may still have running ranks."""
    recorded = status.coordinator
    if not observed.head or observed.connection.error or not (recorded and recorded.pod):
        return False
    report = observed.connection.report
    return report is None or any(role.step is not Step.STOPPED for role in report.roles)


def _release_unused_epochs(observed: Observation, status: GroupStatus) -> GroupStatus:
    """Lower a stopped coordinator's epoch limit to its last epoch, so the next one skips none."""
    report, recorded = observed.connection.report, status.coordinator
    stopped = report is not None and {role.step for role in report.roles} == {Step.STOPPED}
    if report and recorded and report.instance == recorded.instance and stopped:
        recorded = recorded.model_copy(
            update={"epoch_limit": max(report.epoch, recorded.first_epoch - 1)}
        )
    return lifecycle.without_coordinator(conditions.update(status, coordinator=recorded))
