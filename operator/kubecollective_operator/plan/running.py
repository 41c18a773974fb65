"""The plan for a group that has its RayCluster.

It assigns ranks, updates the status, sends the desired state to the coordinator, and removes pods
that are lost.
"""

from __future__ import annotations

from kubecollective.api import GroupStatus, Role
from kubecollective_operator.model.observation import Observation, ObservedNode
from kubecollective_operator.plan import (
    budget,
    conditions,
    contact,
    deadline,
    desired_state,
    fencing,
    head_failures,
    lifecycle,
    pod_removal,
    ranks,
    readiness,
    teardown,
)
from kubecollective_operator.plan.actions import (
    Action,
    Plan,
    RemovePod,
    ResizeRole,
    SendDesiredState,
    SetDisruptionBudget,
)
from kubecollective_worker.contracts import protocol


def keep_running(observed: Observation, status: GroupStatus) -> Plan:
    assert observed.cluster
    head, report = observed.head, observed.connection.report
    if contact.is_pending(observed, status):
        return Plan(status, requeue_after=1.0)  # Keep the old status until the coordinator answers.
    if contact.is_lost(observed, status):
        return _leave_alone(observed, status)
    if failure := head_failures.lost_coordinator(observed, status):
        status = head_failures.record(observed, status, failure)
    if head and report and not status.completion_time:
        status = desired_state.grant_epochs(observed, status, head, report)

    removed = pod_removal.pods_to_replace(observed, status)
    lost = pod_removal.lost_with_node(observed, status)
    placements = {
        role.role: _assign_ranks(observed, status, role, lost)
        for role in observed.group.spec.workers
    }
    if not status.completion_time:
        status = deadline.start_clock(
            observed, readiness.update_status(observed, status, placements)
        )
    if status.completion_time:
        return teardown.after_finishing(observed, status)

    requeue_after: float | None = lifecycle.poll_interval(observed, status)
    if conditions.is_true(status, conditions.READY):
        reset_time = budget.reset_time(observed, status)
        requeue_after = (
            reset_time - observed.now if reset_time and reset_time > observed.now else None
        )
        if reset_time and requeue_after is None:
            status = conditions.update(status, restarts=0)

    actions: list[Action] = [
        ResizeRole(
            observed.cluster,
            role.role,
            role.replicas,
            _surplus_pods(observed, role, placements[role.role]),
        )
        for role in lifecycle.resized_roles(observed)
    ]
    if head and report and not fencing.holds_back(observed, status):
        desired = desired_state.for_running(observed, status, placements)
        if report.applied != desired.digest:
            actions.append(SendDesiredState(desired))
    actions += map(RemovePod, removed)
    if (needed := _needs_disruption_budget(observed, status)) != observed.has_disruption_budget:
        actions.append(SetDisruptionBudget(observed.cluster, needed))
    return Plan(status, tuple(actions), requeue_after)


def _leave_alone(observed: Observation, status: GroupStatus) -> Plan:
    """Say that contact is lost, and keep the pods and the disruption budget as they are."""
    cause = contact.describe_loss(observed, status)
    status = conditions.update(status, ready_ranks=0)
    status = lifecycle.mark_not_ready(observed, status, cause, status.phase or "Provisioning")
    return Plan(status, requeue_after=lifecycle.poll_interval(observed, status))


def _assign_ranks(
    observed: Observation, status: GroupStatus, role: Role, lost: set[str]
) -> tuple[protocol.DesiredPod, ...]:
    pods = {
        pod.name: pod
        for pod in sorted(observed.pods, key=lambda pod: (pod.created, pod.name))
        if pod.role == role.role and pod.node and not pod.terminating and pod.name not in lost
    }
    candidates = [
        ranks.Candidate(name, _location(observed, pod.node)) for name, pod in pods.items()
    ]
    previous = {
        pod.name: pod.first_rank // role.ranks
        for recorded in status.workers
        if recorded.role == role.role
        for pod in recorded.pods
    }
    return tuple(
        protocol.DesiredPod(name, pods[name].uid, pods[name].node, index * role.ranks)
        for name, index in ranks.assign(candidates, role.replicas, previous).items()
    )


def _location(observed: Observation, node: str) -> tuple[str, ...]:
    labels = observed.nodes.get(node, ObservedNode()).labels
    return (*(labels.get(key, "") for key in observed.group.spec.topology_keys), node)


def _surplus_pods(
    observed: Observation, role: Role, placed: tuple[protocol.DesiredPod, ...]
) -> tuple[str, ...]:
    """Return the pods to delete when a role shrinks: those that were given no ranks."""
    kept = {pod.name for pod in placed}
    pods = (pod.name for pod in observed.pods if pod.role == role.role and pod.name not in kept)
    return tuple(sorted(pods)) if len(kept) == role.replicas else ()


def _needs_disruption_budget(observed: Observation, status: GroupStatus) -> bool:
    """Whether the group is a running job, which loses work if a pod is evicted.

    A warm or a stalled group must not block a drain.
    """
    ready = status.condition(conditions.READY)
    if ready and ready.reason == readiness.UNKNOWN_STEP:
        return observed.has_disruption_budget
    started = status.phase in ("Ready", "Recovering")
    stalled = conditions.is_true(status, conditions.STALLED)
    return observed.group.spec.is_job and started and not stalled
