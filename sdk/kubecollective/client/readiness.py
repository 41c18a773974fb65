"""Interprets a group's status for a client that waits: ready, in progress, or blocked."""

from __future__ import annotations

from kubecollective.api import CollectiveGroup, Condition, Failure


def is_true(group: CollectiveGroup, condition: str) -> bool:
    """Whether the condition is true for the current generation of the spec."""
    found = group.status.condition(condition)
    return _is_current(group) and found is not None and found.status == "True"


def is_failed_or_deleting(group: CollectiveGroup) -> bool:
    """Whether the group is in the phase Failed, or is being deleted."""
    failed = _is_current(group) and group.status.phase == "Failed"
    return failed or bool(group.metadata.deletion_timestamp)


def has_finished(group: CollectiveGroup) -> bool:
    return _is_current(group) and group.status.phase in ("Succeeded", "Failed")


def blocked_reason(group: CollectiveGroup) -> str:
    """Return why waiting will not make the group ready, or "" if it still may."""
    name, status = group.metadata.name, group.status
    if group.metadata.deletion_timestamp:
        return f"group {name} is being deleted"
    if not (is_true(group, "Stalled") or is_failed_or_deleting(group)):
        return ""
    summary = _describe_condition(status.condition("Stalled") or status.condition("Ready"))
    failure = status.last_failure
    last_failure = f". Last failure: {describe_failure(failure)}" if failure else ""
    repeated = failure is not None and failure.message in summary
    state = "has failed" if is_failed_or_deleting(group) else "is stalled"
    return f"group {name} {state}: {summary.rstrip('.')}{'' if repeated else last_failure}"


def describe_progress(group: CollectiveGroup) -> str:
    """Return one line with the group's phase, its ready ranks and what it is waiting for."""
    status = group.status
    if not _is_current(group):
        return "waiting for the operator to act on the spec"
    detail = status.condition("Reconciling") or status.condition("Ready")
    message = f": {detail.message}" if detail and detail.message else ""
    return f"{status.phase} ({status.ready_ranks}/{status.world_size} ranks){message}"


def describe_failure(failure: Failure) -> str:
    parts = (
        f"{kind} {value}"
        for kind, value in (
            ("role", failure.role),
            ("rank", failure.rank),
            ("pod", failure.pod),
            ("node", failure.node),
        )
        if value not in (None, "")
    )
    where = ", ".join(parts)
    return f"{failure.reason}{f' ({where})' if where else ''}: {failure.message}"


def _is_current(group: CollectiveGroup) -> bool:
    return group.status.observed_generation >= group.metadata.generation


def _describe_condition(condition: Condition | None) -> str:
    return f"{condition.reason}: {condition.message}" if condition else "no reason is given"
