"""Judges all that was seen of one fault. These functions are pure."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import kubecollective as kc
from bench.soak import workload
from bench.soak.faults import KILL_OPERATOR, WARM, Fault
from bench.soak.target import Json, pod_of
from bench.soak.workload import Record
from kubecollective.api import Failure, GroupStatus, PodStatus

#: The kinds of finding. Any finding fails the soak.
WRONG, HANG, BLAME = "wrong results", "hangs", "wrong blames"
NO_CAUSE, OVERLAP, HARM = "unexplained epochs", "overlapping attempts", "harms"
UNNOTICED, ERROR = "unnoticed faults", "other errors"
FINDINGS = (WRONG, HANG, BLAME, NO_CAUSE, OVERLAP, HARM, UNNOTICED, ERROR)

_NAMES_A_RANK = re.compile(r"\bRank \d")
_PLANNED = ("Reset", "Resized")
_COLOUR_CODE = "\x1b["


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str


@dataclass(frozen=True)
class Observed:
    """What was seen from the end of the fault before until the group had recovered from this."""

    fault: Fault
    #: The Ready status that came before.
    before: GroupStatus
    statuses: Sequence[GroupStatus] = ()
    #: None where there are no Events.
    events: Sequence[Json] | None = None
    records: Sequence[Record] = ()
    #: What the warm group's call with the fault raised, if it did.
    error: kc.Error | None = None
    #: The worker pod that the soak struck from outside, if it did.
    struck: PodStatus | None = None

    @property
    def failures(self) -> list[Failure]:
        """Each version of each new `status.lastFailure`. A later one may refine the reason."""
        old = self.before.last_failure and self.before.last_failure.time
        found = (status.last_failure for status in self.statuses)
        new = (failure for failure in found if failure and failure.time != old)
        return list({failure.model_dump_json(): failure for failure in new}.values())

    @property
    def injectors(self) -> list[int]:
        """The ranks that took an action, in order of time."""
        return [record.rank for record in self.records if record.kind == workload.INJECTED]

    @property
    def new_epochs(self) -> list[int]:
        """The epochs that ranks started in, by their own account."""
        started = {record.epoch for record in self.records if record.kind == workload.STARTED}
        return sorted(epoch for epoch in started if epoch > self.before.epoch)


def of_ranks(records: Sequence[Record]) -> list[Finding]:
    """What the ranks themselves found. It holds even if the group never recovered."""
    kinds = {workload.WRONG: WRONG, workload.OVERLAP: OVERLAP}
    found = (Finding(kinds[record.kind], record.text) for record in records if record.kind in kinds)
    return list(dict.fromkeys(found))


def of_recovery(seen: Observed) -> list[Finding]:
    """What is wrong with how a group that has recovered did so, and with what it reported."""
    if seen.fault.kind.action and not set(seen.injectors) & set(seen.fault.acting_ranks):
        # Otherwise a call that failed for another reason would pass for a fault that was survived.
        return [Finding(ERROR, f"no rank injected the fault. The call gave {seen.error!r}")]
    if seen.fault.kind.outside == KILL_OPERATOR:
        return [Finding(HARM, f"the loss of the operator {what}") for what in _harm(seen)]
    if _went_unnoticed(seen):
        return [Finding(UNNOTICED, "a call returned in spite of its fault")]
    blames = dict.fromkeys([*_blame_in_status(seen), *_blame_in_call(seen)])
    return [
        *(Finding(BLAME, what) for what in blames),
        *(Finding(NO_CAUSE, what) for what in _missing_causes(seen)),
    ]


def _harm(seen: Observed) -> Iterator[str]:
    if seen.error:
        yield f"failed a call: {seen.error!r}"
    if seen.new_epochs:
        yield f"started the ranks again, in epochs {seen.new_epochs}"
    if seen.failures:
        yield f"was recorded as a failure: {seen.failures[0].message}"
    kept = ("phase", "epoch", "restarts", "workers")
    for name in kept:
        if any(getattr(status, name) != getattr(seen.before, name) for status in seen.statuses):
            yield f"changed status.{name}"


def _went_unnoticed(seen: Observed) -> bool:
    kind = seen.fault.kind
    must_raise = (kind.action or kind.is_ours) and not kind.only_leaves_work
    return bool(seen.fault.group == WARM and must_raise and not seen.error)


def _blame_in_status(seen: Observed) -> Iterator[str]:
    kind, failures = seen.fault.kind, seen.failures
    only_the_call = seen.fault.group == WARM and (kind.only_raises or kind.only_leaves_work)
    if only_the_call or not (kind.action or kind.is_ours):
        yield from (f"no process failed, and status says: {each.message}" for each in failures)
        return
    if not failures:
        yield "status records no failure"
        return
    for failure in failures:
        yield from _wrong_in(failure, seen)
    if seen.struck and all(each.pod != seen.struck.name for each in failures):
        yield f"status does not name pod {seen.struck.name}: {failures[-1].message}"
    last = failures[-1]
    if kind.reasons and last.reason not in kind.reasons:
        yield f"the reason is {last.reason}, and not {' or '.join(kind.reasons)}: {last.message}"
    if kind.outside and last.rank is not None:
        yield f"no rank failed last, and status says: {last.message}"
    if kind.second_action in ("kill", "hang") and last.rank != seen.fault.second_rank:
        yield f"rank {seen.fault.second_rank} failed last, and status says: {last.message}"
    hangs = "hang" in (kind.action.split(" ")[0], kind.second_action)
    if hangs and not re.search(r"workload\.py:\d+", last.message):
        yield f"the line at which the rank hangs is not named: {last.message}"


def _wrong_in(failure: Failure, seen: Observed) -> Iterator[str]:
    guilty = _guilty(seen)
    if failure.rank not in guilty:
        yield f"status blames rank {failure.rank}, and not {_name(guilty)}: {failure.message}"
    elif failure.rank is None:
        if _NAMES_A_RANK.match(failure.message):
            yield f"no rank is at fault, and the message names one: {failure.message}"
        if failure.pod in _innocent_pods(seen):
            yield f"status blames pod {failure.pod}, which was not struck: {failure.message}"
    else:
        pod = pod_of(failure.rank, seen.before)
        if (failure.pod, failure.node) != (pod.name, pod.node):
            yield f"rank {failure.rank} is not in pod {failure.pod} on node {failure.node}"
    if _COLOUR_CODE in failure.message:
        yield f"the message holds colour codes: {failure.message!r}"


def _blame_in_call(seen: Observed) -> Iterator[str]:
    error, guilty = seen.error, _guilty(seen)
    if isinstance(error, kc.RankError):
        # An error of the call as a whole names no rank, but a rank's own exception must.
        allowed = guilty if seen.fault.kind.only_raises else guilty | {None}
        if error.rank not in allowed:
            yield f"the call blames rank {error.rank}, and not {_name(guilty)}: {error.message}"
    elif error and seen.fault.kind.only_raises:
        yield f"the call does not raise the rank's exception, but {error!r}"


def _guilty(seen: Observed) -> set[int | None]:
    """The ranks that may be named, with None if naming no rank is right."""
    kind = seen.fault.kind
    ranks = [] if kind.action == "kill subreaper" else seen.injectors
    # NCCL does not compare sizes. Every rank enters the collective, and it hangs.
    undecidable = kind.action == "wrong size" and seen.before.backend == "nccl"
    return {*ranks, None} if kind.is_ours or undecidable else {*ranks}


def _innocent_pods(seen: Observed) -> set[str]:
    struck = [seen.struck, *(pod_of(rank, seen.before) for rank in seen.injectors)]
    return {pod.name for pod in seen.before.workers[0].pods if pod not in struck}


def _name(ranks: set[int | None]) -> str:
    return " or ".join(sorted("no rank" if rank is None else f"rank {rank}" for rank in ranks))


def _missing_causes(seen: Observed) -> Iterator[str]:
    """Each new epoch needs a cause of its own: a failure, a Warning, or the Event of a planned one.

    An Event that repeats a failure is not another cause.
    """
    if seen.events is None:
        return
    explaining = [e for e in seen.events if e["type"] == "Warning" or e["reason"] in _PLANNED]
    causes = max(len({failure.time for failure in seen.failures}), len(explaining))
    if causes < len(seen.new_epochs):
        yield f"the ranks started epochs {seen.new_epochs}, and {causes} causes were reported"
