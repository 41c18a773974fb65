"""The plan for a group that has its RayCluster.

It assigns ranks, updates the status, sends the desired state to the coordinator, and removes pods
that are lost.
"""

from __future__ import annotations

from collections.abc import Iterator

from kubecollective.api import GroupStatus
from kubecollective_operator.manifests.disruption import pods_to_keep
from kubecollective_operator.model.observation import Observation
from kubecollective_operator.plan import (
    budget,
    conditions,
    contact,
    cpu_pods,
    deadline,
    desired_state,
    fencing,
    head_failures,
    lifecycle,
    placement,
    pod_removal,
    readiness,
    sizes,
    teardown,
)
from kubecollective_operator.plan.actions import (
    Action,
    AvoidNodes,
    DeletePod,
    Plan,
    RemovePod,
    ResizeRole,
    SendDesiredState,
    SetDisruptionBudget,
)
from kubecollective_operator.plan.placement import Placements

_SHORT_POLL_SECONDS = 10.0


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
        role.role: placement.place(observed, status, role, lost)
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

    # No event signals the loss of a node.
    if sizes.is_short_of_pods(observed, status) or cpu_pods.are_missing(observed):
        requeue_after = min(requeue_after or _SHORT_POLL_SECONDS, _SHORT_POLL_SECONDS)

    actions = [*_resize(observed, placements), *cpu_pods.resize(observed)]
    if (avoided := tuple(status.avoided_nodes or ())) != observed.cluster.avoided_nodes:
        actions.append(AvoidNodes(observed.cluster, avoided))
    if head and report and not fencing.holds_back(observed, status):
        desired = desired_state.for_running(observed, status, placements)
        if report.applied != desired.digest:
            actions.append(SendDesiredState(desired))
    actions += map(RemovePod, removed)
    actions += map(DeletePod, pod_removal.unwanted(observed, status))
    actions += _keep_disruption_budget(observed, status)
    return Plan(status, tuple(actions), requeue_after)


def _leave_alone(observed: Observation, status: GroupStatus) -> Plan:
    """Say that contact is lost, and keep the pods and the disruption budget as they are."""
    cause = contact.describe_loss(observed, status)
    status = conditions.update(status, ready_ranks=0)
    status = lifecycle.mark_not_ready(observed, status, cause, status.phase or "Provisioning")
    return Plan(status, requeue_after=lifecycle.poll_interval(observed, status))


def _resize(observed: Observation, placements: Placements) -> Iterator[Action]:
    assert observed.cluster
    for role in lifecycle.resized_roles(observed):
        if (surplus := placement.surplus(observed, role, placements[role.role])) is not None:
            yield ResizeRole(observed.cluster, role.role, role.pod_count, surplus)


def _keep_disruption_budget(observed: Observation, status: GroupStatus) -> Iterator[Action]:
    assert observed.cluster
    needed, present = _needs_disruption_budget(observed, status), observed.has_disruption_budget
    outdated = observed.budget_pods not in (None, pods_to_keep(observed.group))
    if present and (outdated or not needed):
        yield SetDisruptionBudget(observed.cluster, present=False)
    if needed and (outdated or not present):
        yield SetDisruptionBudget(observed.cluster, present=True)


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
