"""The plan for a group that has its RayCluster.

It assigns ranks, updates the status, sends the desired state to the coordinator, and removes pods
that are lost.
"""

from __future__ import annotations

from kubecollective.api import GroupStatus, Role
from kubecollective_operator.model.observation import Observation, ObservedNode
from kubecollective_operator.plan import (
    conditions,
    desired_state,
    lifecycle,
    ranks,
    readiness,
    recovery,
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
    if status.coordinator and status.coordinator.pod and not (report or observed.connection.error):
        # The operator has just started. Keep the old status until the coordinator answers.
        return Plan(status, requeue_after=1.0)
    if failure := recovery.lost_coordinator(observed, status):
        status = recovery.record_head_failure(observed, status, failure)
    if head and report and not status.completion_time:
        status = desired_state.grant_epochs(observed, status, head, report)

    placements = {
        role.role: _assign_ranks(observed, status, role) for role in observed.group.spec.workers
    }
    if not status.completion_time:
        status = readiness.update_status(observed, status, placements)
    if status.completion_time:
        return teardown.after_finishing(observed, status)

    requeue_after: float | None = lifecycle.poll_interval(observed, status)
    if conditions.is_true(status, conditions.READY):
        reset_time = recovery.restarts_reset_time(observed, status)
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
    if head and report:
        desired = desired_state.for_running(observed, status, placements)
        if report.applied != desired.digest:
            actions.append(SendDesiredState(desired))
    abandoned = {uid for role in (report.roles if report else ()) for uid in role.abandoned}
    actions += [
        RemovePod(p) for p in observed.pods if p.uid in abandoned or observed.on_dead_node(p)
    ]
    if (needed := _needs_disruption_budget(observed, status)) != observed.has_disruption_budget:
        actions.append(SetDisruptionBudget(observed.cluster, needed))
    return Plan(status, tuple(actions), requeue_after)


def _assign_ranks(
    observed: Observation, status: GroupStatus, role: Role
) -> tuple[protocol.DesiredPod, ...]:
    pods = {
        pod.name: pod
        for pod in sorted(observed.pods, key=lambda pod: (pod.created, pod.name))
        if pod.role == role.role
        and pod.node
        and not pod.terminating
        and not observed.on_dead_node(pod)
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
    started = status.phase in ("Ready", "Recovering")
    stalled = conditions.is_true(status, conditions.STALLED)
    return observed.group.spec.is_job and started and not stalled
