"""Says why an elastic role waits or runs on fewer pods than its `replicas`."""

from __future__ import annotations

from collections.abc import Sequence

from kubecollective.api import GroupStatus, RoleStatus
from kubecollective_operator.model.observation import Cause, Observation
from kubecollective_operator.plan import placement, pod_problems
from kubecollective_worker.contracts.protocol import RoleReport


def waiting(
    observed: Observation, status: GroupStatus, reports: Sequence[RoleReport]
) -> Cause | None:
    """Report an elastic role that has too few pods to go on as it is, or at all."""
    spec = observed.group.spec
    for role, current, recorded in zip(spec.workers, reports, status.workers, strict=True):
        told = placement.report_of(observed, role.role)
        if not (role.min_replicas and told) or current.joined or told.joined:
            continue
        there = told.answering.count("1") + sum(s.answers and not s.trouble for s in told.spares)
        why = _why_short(observed, recorded)
        if there < role.min_replicas and (why or recorded.epoch):
            what = f"has {there} of the {role.min_replicas} pods that it needs at the least"
            return Cause("BelowMinReplicas", f"Role {role.role} {what}, and waits for more.{why}")
        if role.min_replicas <= there < len(told.members):
            seconds = spec.recovery.shrink_after_seconds
            what = f"has {there} of its {len(told.members)} pods, and waits up to {seconds} s"
            return Cause("WaitingToShrink", f"Role {role.role} {what} for more.{why}")
    return None


def shortfall(observed: Observation, status: GroupStatus) -> str:
    """Return what a Ready group's message says of the roles that are below their `replicas`."""
    text = ""
    for role, recorded in zip(observed.group.spec.workers, status.workers, strict=True):
        if len(recorded.pods) < role.replicas:
            text += f" Role {role.role} runs on {len(recorded.pods)} of its {role.replicas} pods."
            text += _why_short(observed, recorded)
    return text


def is_short_of_pods(observed: Observation, status: GroupStatus) -> bool:
    """Whether a role that could be Ready without them lacks a member or a ready spare."""
    return any(
        len(recorded.pods) + sum(spare.ready for spare in recorded.spares) < role.pod_count
        for role, recorded in zip(observed.group.spec.workers, status.workers, strict=True)
        if recorded.spares is not None
    )


def _why_short(observed: Observation, role: RoleStatus) -> str:
    if problem := pod_problems.of_pods(observed, [role.role]):
        return f" {problem.message}"
    failed = next((spare for spare in role.spares or () if spare.message), None)
    return f" Pod {failed.name} has failed its check: {failed.message}" if failed else ""
