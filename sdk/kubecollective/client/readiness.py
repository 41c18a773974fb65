"""What a group's status means for somebody who waits for it."""

from __future__ import annotations

from kubecollective.api import CollectiveGroup, Condition, Failure


def holds(group: CollectiveGroup, condition: str) -> bool:
    """Whether the condition is true of the present spec, and not just of the one before it."""
    found = group.status.condition(condition)
    return _is_current(group) and found is not None and found.status == "True"


def is_over(group: CollectiveGroup) -> bool:
    """Whether it has failed for good, or is being deleted."""
    failed = _is_current(group) and group.status.phase == "Failed"
    return failed or bool(group.metadata.deletion_timestamp)


def hopeless(group: CollectiveGroup) -> str:
    """Say why the group will not become ready by itself, or nothing if it may."""
    name, status = group.metadata.name, group.status
    if group.metadata.deletion_timestamp:
        return f"group {name} is being deleted"
    if not (holds(group, "Stalled") or is_over(group)):
        return ""
    verdict = _sentence(status.condition("Stalled") or status.condition("Ready"))
    failure = status.last_failure
    blame = f". Last failure: {describe(failure)}" if failure else ""
    repeated = failure is not None and failure.message in verdict
    state = "has failed" if is_over(group) else "is stalled"
    return f"group {name} {state}: {verdict.rstrip('.')}{'' if repeated else blame}"


def progress(group: CollectiveGroup) -> str:
    """One line on where the group stands."""
    status = group.status
    if not _is_current(group):
        return "waiting for the operator to act on the spec"
    detail = status.condition("Reconciling") or status.condition("Ready")
    message = f": {detail.message}" if detail and detail.message else ""
    return f"{status.phase} ({status.ready_ranks}/{status.world_size} ranks){message}"


def describe(failure: Failure) -> str:
    places = (
        f"{kind} {value}"
        for kind, value in (
            ("role", failure.role),
            ("rank", failure.rank),
            ("pod", failure.pod),
            ("node", failure.node),
        )
        if value not in (None, "")
    )
    where = ", ".join(places)
    return f"{failure.reason}{f' ({where})' if where else ''}: {failure.message}"


def _is_current(group: CollectiveGroup) -> bool:
    return group.status.observed_generation >= group.metadata.generation


def _sentence(condition: Condition | None) -> str:
    return f"{condition.reason}: {condition.message}" if condition else "no reason is given"
