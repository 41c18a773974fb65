"""The invariants of a group's status, as one function that tests run on every status they see."""

from datetime import datetime

from kubecollective.api import GroupStatus

STEPS = ("Provisioned", "RanksAssigned", "RendezvousComplete", "Initialized")

#: For each phase, the conditions that must be true, and those that must not be.
PHASES = {
    "Pending": ((), ("Provisioned", "Ready", "Succeeded", "TornDown")),
    "Provisioning": ((), ("Ready", "Succeeded", "TornDown")),
    "Initializing": (("Provisioned",), ("Ready", "Succeeded", "TornDown")),
    "Ready": (("Ready", "Initialized"), ("Succeeded", "TornDown")),
    "Recovering": ((), ("Ready", "Succeeded", "TornDown")),
    "Suspended": (("Suspended", "TornDown"), ("Ready", "Succeeded", "Reconciling", "Stalled")),
    "Succeeded": (("Ready", "Succeeded"), ()),
    "Failed": (("Stalled",), ("Ready", "Succeeded")),
    "Terminating": (("Reconciling",), ("Ready",)),
}


def check(status: GroupStatus, previous: GroupStatus | None = None) -> None:
    """Raise AssertionError if `status` is wrong, or cannot come straight after `previous`."""
    violations = [
        *_violations(status),
        *(_transition_violations(previous, status) if previous else ()),
    ]
    if violations:
        before = f"\nbefore: {_summary(previous)}" if previous else ""
        raise AssertionError(f"{'; '.join(violations)}\nstatus: {_summary(status)}{before}")


def _violations(status):
    if status == GroupStatus():  # The operator has not written a status yet.
        return
    true = {condition.type for condition in status.conditions if condition.status == "True"}
    yield from _condition_fields(status)
    yield from _kstatus(status, true)
    yield from _readiness(status, true)
    yield from _phase(status, true)
    for role in status.workers:
        yield from _rank_table(role, complete=status.phase == "Ready")


def _condition_fields(status):
    if len({condition.type for condition in status.conditions}) < len(status.conditions):
        yield "a condition is there twice"
    for condition in status.conditions:
        if condition.status not in ("True", "False"):
            yield f"{condition.type} is neither true nor false"
        if not (condition.reason.isalnum() and condition.message):
            yield f"{condition.type} needs a one-word reason and a message"
        if not condition.last_transition_time:
            yield f"{condition.type} has no time"
        if condition.observed_generation != status.observed_generation:
            yield f"{condition.type} is about another generation than the status"


def _kstatus(status, true):
    busy = {kind for kind in ("Reconciling", "Stalled") if status.condition(kind)}
    if (status.condition("Ready") is None) != (status.phase == "Suspended"):
        yield "Ready must be absent while the group is Suspended, and present otherwise"
    if busy - true:
        yield "Reconciling and Stalled may be present only while true"
    if len(busy) == 2:
        yield "Reconciling and Stalled are both present"
    if "Ready" in true and busy:
        yield f"Ready is true beside {busy.pop()}"
    if "Ready" not in true and not busy and status.phase != "Suspended":
        yield "the group is not Ready, and neither Reconciling nor Stalled"


def _readiness(status, true):
    reached = [step in true for step in STEPS]
    if reached != sorted(reached, reverse=True):
        yield "a step is true before an earlier one"
    if not 0 <= status.ready_ranks <= status.world_size:
        yield "readyRanks is not within worldSize"
    if "Ready" in true and "Succeeded" not in true:
        if "Initialized" not in true:
            yield "Ready is true without Initialized"
        if not status.world_size == status.ready_ranks == sum(w.world_size for w in status.workers):
            yield "Ready is true, but not every rank is ready"
        if not all(link.ready for link in status.links):
            yield "Ready is true, but not every link is ready"
    if "TornDown" in true and (any(reached) or status.ready_ranks):
        yield "TornDown is true while ranks are up"


def _phase(status, true):
    if status.phase not in PHASES:
        yield f"{status.phase} is no phase"
        return
    needed, forbidden = PHASES[status.phase]
    yield from (f"phase {status.phase} needs {kind}" for kind in needed if kind not in true)
    yield from (f"phase {status.phase} excludes {kind}" for kind in forbidden if kind in true)
    if status.phase in ("Succeeded", "Failed") and not status.completion_time:
        yield f"phase {status.phase} needs a completionTime"


def _rank_table(role, complete):
    """Ranks never overlap. They may have a gap only while a pod is missing."""
    firsts = [pod.first_rank for pod in role.pods]
    if len({pod.name for pod in role.pods}) < len(firsts):
        yield f"role {role.role} lists a pod twice"
    if firsts != sorted(set(firsts)) or not all(0 <= first < role.world_size for first in firsts):
        yield f"the ranks of role {role.role} overlap, or are out of order or out of range"
    if complete:
        size, rest = divmod(role.world_size, len(firsts) or 1)
        if rest or firsts != list(range(0, role.world_size, size or 1)):
            yield f"the ranks of role {role.role} are not contiguous"


def _transition_violations(previous, status):
    if status.epoch < previous.epoch:
        yield "the epoch went back"
    if status.observed_generation < previous.observed_generation:
        yield "observedGeneration went back"
    if _epoch_limit(status) < status.epoch and status.coordinator:
        yield "the epoch is beyond those that were granted"
    if status.spec_hash not in (None, previous.spec_hash):  # A new spec starts afresh.
        return
    finished = previous.phase in ("Succeeded", "Failed") and status.spec_hash
    if finished and status.phase not in (previous.phase, "Terminating"):
        yield f"phase {previous.phase} is final"
    for new in status.conditions:
        old = previous.condition(new.type)
        if old is None or old.last_transition_time == new.last_transition_time:
            continue
        if old.status == new.status:
            yield f"the time of {new.type} moved, and its status did not"
        elif _transition_time(new) < _transition_time(old):
            yield f"the time of {new.type} went back"


def _epoch_limit(status):
    return status.coordinator.epoch_limit if status.coordinator else 0


def _transition_time(condition):
    return datetime.fromisoformat(condition.last_transition_time.replace("Z", "+00:00"))


def _summary(status):
    conditions = (
        f"{c.type}={c.status} ({c.reason}, {c.last_transition_time})" for c in status.conditions
    )
    ranks = f"{status.ready_ranks}/{status.world_size} ranks"
    return ", ".join([str(status.phase), f"epoch {status.epoch}", ranks, *conditions])
