"""Pure decisions about a call: may it run, which rank failed, and are the ranks still in step.

Ranks are "in step" when all have entered the same collectives, so that the next ones pair up.
"""

from __future__ import annotations

from collections.abc import Mapping

from kubecollective_worker.contracts.calls import (
    PYTHON,
    Call,
    CallResult,
    RankException,
    RankOutcome,
    Reply,
    ResultKind,
)
from kubecollective_worker.contracts.limits import MAX_ARGUMENT_BYTES, MAX_CODE_BYTES, describe_size
from kubecollective_worker.contracts.ranks import name_ranks
from kubecollective_worker.sequencing.interface import EpochEnd, Formation

_LOST_STATE = "ctx.state and the actor instances are lost on some ranks or all: set them up again"


def refusal_reason(call: Call) -> str:
    """Why the call is refused (its Python version or its size), or "" if it is acceptable."""
    if call.python not in ("", PYTHON):
        return (
            f"the client runs Python {call.python} and the group runs Python {PYTHON}. Functions "
            f"travel as bytecode, so use Python {PYTHON}, or give the group another image"
        )
    if len(call.payload) > MAX_ARGUMENT_BYTES:
        return (
            f"the function and its arguments are {describe_size(len(call.payload))}, and the limit "
            f"is {describe_size(MAX_ARGUMENT_BYTES)}. Let the ranks load large data themselves"
        )
    if (size := call.size - len(call.payload)) > MAX_CODE_BYTES:
        return (
            f"your own modules are {describe_size(size)}, and the limit is "
            f"{describe_size(MAX_CODE_BYTES)}. Install large packages in the group's image"
        )
    return ""


def check_formation(call: Call, formation: Formation) -> CallResult | None:
    """The error for a call that must not run on this formation, or None if it may run."""
    if call.rank is not None and not 0 <= call.rank < formation.world_size:
        last = formation.world_size - 1
        return CallResult(
            ResultKind.REFUSED, f"there is no rank {call.rank}: the ranks are 0 to {last}"
        )
    if call.seen_epoch is not None and formation.state_epoch > call.seen_epoch:
        return CallResult(
            ResultKind.REFORMED,
            f"the group formed again with new processes in epoch {formation.state_epoch}, and this "
            f"call was not run. {_LOST_STATE}",
        )
    return None


def raised_by_rank(outcomes: Mapping[int, RankOutcome]) -> dict[int, RankException]:
    return {
        rank: outcome.reply.raised
        for rank, outcome in outcomes.items()
        if outcome.reply and outcome.reply.raised
    }


def root_cause_result(raised: Mapping[int, RankException]) -> CallResult:
    """The result that names the first rank, in order of arrival, whose error is no peer error."""
    causes = [rank for rank, error in raised.items() if not error.peer_error]
    rank = causes[0] if causes else next(iter(raised))
    error = raised[rank]
    also = f" ({name_ranks(causes[1:])} raised too)" if causes[1:] else ""
    return CallResult(
        ResultKind.RAISED,
        f"rank {rank} raised {error.summary}{also}",
        rank,
        error.traceback,
        (error.pickled,) if error.pickled else (),
    )


def epoch_ended_result(epoch_end: EpochEnd) -> CallResult:
    """The result of a call whose epoch ended while it ran."""
    failure = epoch_end.failure
    why = "the group was reset or stopped"
    if failure:
        who = "the group" if failure.rank is None else f"rank {failure.rank}"
        where = f" in pod {failure.pod}" if failure.pod else ""
        why = f"{who} failed{where} ({failure.reason}: {failure.message})"
    message = f"{why} during this call, which may have run in part"
    rank = failure.rank if failure else None
    if epoch_end.state_lost:
        return CallResult(ResultKind.REFORMED, f"{message}. {_LOST_STATE}", rank)
    if failure:
        return CallResult(ResultKind.RAISED, message, rank, failure.log_tail)
    return CallResult(ResultKind.UNAVAILABLE, message)


def unpaired_collective_error(
    outcomes: Mapping[int, RankOutcome], world_size: int
) -> CallResult | None:
    """The error for a call that returned although only some ranks began a collective, or None.

    NCCL only queues a collective, as `async_op=True` does, so the rank returns as if all were
    well, and its collective would pair with the next call's.
    """
    if len(outcomes) == world_size:
        for group in {group for outcome in outcomes.values() for group in outcome.unfinished}:
            counts = _entered_counts(outcomes, group)
            if behind := [rank for rank in counts if counts[rank] < max(counts.values())]:
                message = f"{name_ranks(behind)} returned without a collective that others began"
                return CallResult(ResultKind.RAISED, message, min(behind))
        return None
    for rank, outcome in outcomes.items():
        if any(outcome.entered.get(group) for group in outcome.reply.groups):
            message = f"rank {rank} began a collective in a call to it alone. Call all the ranks"
            return CallResult(ResultKind.RAISED, message, rank)
    return None


def in_step(outcomes: Mapping[int, RankOutcome], called_count: int, world_size: int) -> bool:
    """Whether the ranks' next collectives are certain to pair up correctly after a failed call."""
    if len(outcomes) < called_count:
        return False
    # An error on a link to another role is no reason to abandon the role's own communicator.
    raised = raised_by_rank(outcomes)
    if any(error.distributed and not outcomes[rank].linked for rank, error in raised.items()):
        return False
    if called_count < world_size:
        return not any(any(outcome.entered.values()) for outcome in outcomes.values())
    replies: list[Reply] = [outcome.reply for outcome in outcomes.values() if outcome.reply]
    if len({reply.groups_made for reply in replies}) > 1:
        return False
    entered = {group for outcome in outcomes.values() for group in outcome.entered}
    return all(len(set(_entered_counts(outcomes, group).values())) <= 1 for group in entered)


def _entered_counts(outcomes: Mapping[int, RankOutcome], group: str) -> dict[int, int]:
    """How many operations each rank that could be in the process group has entered in it."""
    named = any(outcome.reply and group in outcome.reply.groups for outcome in outcomes.values())
    return {
        rank: outcome.entered.get(group, 0)
        for rank, outcome in outcomes.items()
        if not named or not outcome.reply or group in outcome.reply.groups
    }
