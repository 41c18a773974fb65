"""The plan for a group that has its cluster: place the ranks, instruct the coordinator, report."""

from __future__ import annotations

from kubecollective.api import GroupStatus, Role
from kubecollective_operator.model.observation import Observation, ObservedNode
from kubecollective_operator.plan import (
    conditions,
    instruction,
    lifecycle,
    ranks,
    readiness,
    recovery,
    teardown,
)
from kubecollective_operator.plan.actions import Action, Instruct, Plan, RemovePod, Resize, Shield
from kubecollective_worker.contracts import protocol


def keep_running(seen: Observation, status: GroupStatus) -> Plan:
    assert seen.cluster
    head, report = seen.head, seen.contact.report
    if status.coordinator and status.coordinator.pod and not (report or seen.contact.error):
        # The operator has just started. Until the coordinator answers, the old status is the best.
        return Plan(status, again=1.0)
    if lost := recovery.lost_coordinator(seen, status):
        status = recovery.record(seen, status, lost)
    if head and report and not status.completion_time:
        status = instruction.grant(seen, status, head, report)

    placements = {role.role: _place(seen, status, role) for role in seen.group.spec.workers}
    if not status.completion_time:
        status = readiness.describe(seen, status, placements)
    if status.completion_time:
        return teardown.after_finishing(seen, status)

    again: float | None = lifecycle.look_again(seen, status)
    if conditions.is_true(status, conditions.READY):
        forgiven = recovery.forgiven_at(seen, status)
        again = forgiven - seen.now if forgiven and forgiven > seen.now else None
        if forgiven and again is None:
            status = conditions.update(status, restarts=0)

    actions: list[Action] = [
        Resize(seen.cluster, role.role, role.replicas, _surplus(seen, role, placements[role.role]))
        for role in lifecycle.resized_roles(seen)
    ]
    if head and report:
        desired = instruction.desired(seen, status, placements)
        if report.applied != desired.digest:
            actions.append(Instruct(desired))
    abandoned = {uid for role in (report.roles if report else ()) for uid in role.abandoned}
    actions += [RemovePod(p) for p in seen.pods if p.uid in abandoned or seen.on_dead_node(p)]
    if (wanted := _wants_shield(seen, status)) != seen.has_budget:
        actions.append(Shield(seen.cluster, wanted))
    return Plan(status, tuple(actions), again)


def _place(seen: Observation, status: GroupStatus, role: Role) -> tuple[protocol.DesiredPod, ...]:
    pods = {
        pod.name: pod
        for pod in sorted(seen.pods, key=lambda pod: (pod.created, pod.name))
        if pod.role == role.role and pod.node and not pod.leaving and not seen.on_dead_node(pod)
    }
    keys = seen.group.spec.topology_keys
    candidates = [
        ranks.Candidate(
            name,
            (*(seen.nodes.get(pod.node, ObservedNode()).labels.get(k, "") for k in keys), pod.node),
        )
        for name, pod in pods.items()
    ]
    previous = {
        pod.name: pod.first_rank // role.ranks
        for known in status.workers
        if known.role == role.role
        for pod in known.pods
    }
    return tuple(
        protocol.DesiredPod(name, pods[name].uid, pods[name].node, place * role.ranks)
        for name, place in ranks.assign(candidates, role.replicas, previous).items()
    )


def _surplus(
    seen: Observation, role: Role, placed: tuple[protocol.DesiredPod, ...]
) -> tuple[str, ...]:
    kept = {pod.name for pod in placed}
    pods = (pod.name for pod in seen.pods if pod.role == role.role and pod.name not in kept)
    return tuple(sorted(pods)) if len(kept) == role.replicas else ()


def _wants_shield(seen: Observation, status: GroupStatus) -> bool:
    """A job loses work when a pod is evicted. A warm or a stalled group must not block a drain."""
    started = status.phase in ("Ready", "Recovering")
    return seen.group.spec.is_job and started and not conditions.is_true(status, conditions.STALLED)
