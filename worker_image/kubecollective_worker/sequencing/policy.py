"""Pure decisions about a call: may it run, which rank failed, and are the ranks still in step.

Ranks are "in step" when all that they have begun has paired up, so that the next ones will.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kubecollective_worker.contracts.calls import (
    PYTHON,
    Call,
    CallResult,
    RankException,
    RankOutcome,
    ResultKind,
)
from kubecollective_worker.contracts.limits import MAX_ARGUMENT_BYTES, MAX_CODE_BYTES, describe_size
from kubecollective_worker.contracts.ranks import name_ranks
from kubecollective_worker.sequencing import losses, pairing
from kubecollective_worker.sequencing.interface import EpochEnd, Formation

#: How much of an exception's text the cause of a re-formation repeats.
_MAX_SUMMARY = 200
_DIFFERENT = "the ranks had not all begun the same operations"


def refusal_reason(call: Call) -> str:
    """Why the call is refused (its Python version or its size), or "" if it is acceptable."""
    if call.python not in ("", PYTHON):
        return (
            f"the client runs Python {call.python} and the group runs Python {PYTHON}. This client "
            f"sends functions as bytecode, so upgrade it, or use Python {PYTHON}"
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
            f"the group formed again with new processes in epoch {formation.state_epoch}"
            f"{losses.the_cause(formation.state_cause)}, and this call was not run. {losses.STATE}",
        )
    return None


def raised_by_rank(outcomes: Mapping[int, RankOutcome]) -> dict[int, RankException]:
    return {
        rank: outcome.reply.raised
        for rank, outcome in outcomes.items()
        if outcome.reply and outcome.reply.raised
    }


def root_cause_result(raised: Mapping[int, RankException], formation: Formation) -> CallResult:
    """The result that names the first rank, in order of arrival, whose error is no peer error."""
    causes = [rank for rank, error in raised.items() if not error.peer_error]
    rank = causes[0] if causes else next(iter(raised))
    error = raised[rank]
    also = f" ({name_ranks(causes[1:])} raised too)" if causes[1:] else ""
    result = CallResult(
        ResultKind.RAISED,
        f"rank {rank} raised {error.summary}{also}",
        rank,
        error.traceback,
        (error.pickled,) if error.pickled else (),
        error.exit_code,
    )
    return losses.with_note(result, losses.behind(error, formation))


def epoch_ended_result(epoch_end: EpochEnd) -> CallResult:
    """The result of a call whose epoch ended while it ran."""
    failure = epoch_end.failure
    why = "the epoch ended" if epoch_end.cause else "the group was reset or stopped"
    if failure:
        who = "the group" if failure.rank is None else f"rank {failure.rank}"
        where = f" in pod {failure.pod}" if failure.pod else ""
        why = f"{who} failed{where} ({failure.reason}: {failure.message})"
    message = f"{why} during this call, which may have run in part"
    if not failure:
        message += losses.the_cause(epoch_end.cause)
    elif failure.reason == "PodLost":  # Only the kubelet knows why, and it tells the operator.
        message += ". It may have run out of memory: the group's status will say"
    rank = failure.rank if failure else None
    if epoch_end.state_lost:
        return CallResult(ResultKind.REFORMED, f"{message}. {losses.STATE}", rank)
    if failure:
        result = CallResult(ResultKind.RAISED, message, rank, failure.log_tail)
        return losses.with_note(result, losses.of_groups(epoch_end))
    result = CallResult(ResultKind.UNAVAILABLE, message)
    return losses.with_note(result, epoch_end.cause and losses.of_groups(epoch_end))


def unpaired_result(unpaired: pairing.Unpaired) -> CallResult:
    """The result of a call whose ranks all returned, but left something unpaired."""
    message = f"{unpaired.what}. {unpaired.advice}" if unpaired.advice else unpaired.what
    return CallResult(ResultKind.RAISED, message, unpaired.rank)


def why_out_of_step(
    outcomes: Mapping[int, RankOutcome], called_ranks: Sequence[int], world_size: int
) -> str:
    """After a failed call: why the ranks' next operations might pair up wrongly, as a clause.

    It is "" if they are certain not to.
    """
    if running := [rank for rank in called_ranks if rank not in outcomes]:
        return f"{name_ranks(running)} did not stop when interrupted"
    # An error on a link to another role is no reason to abandon the role's own communicator.
    raised = raised_by_rank(outcomes)
    if failed := [r for r, error in raised.items() if error.distributed and not outcomes[r].linked]:
        return f"an operation of torch.distributed failed on {name_ranks(failed)}"
    if pairing.in_role(outcomes, world_size):
        return _DIFFERENT
    # An interrupt can land between an operation's record and its start, so tallies prove nothing.
    if cut := [rank for rank, outcome in outcomes.items() if _interrupted_among_messages(outcome)]:
        return f"{name_ranks(cut)} may have been interrupted in a send or a receive"
    if len(called_ranks) < world_size:
        entered = any(any(outcome.entered.values()) for outcome in outcomes.values())
        return _DIFFERENT if entered else ""
    if len({outcome.reply.groups_made for outcome in outcomes.values() if outcome.reply}) > 1:
        return "only some ranks had made a new process group"
    return _DIFFERENT if pairing.unequal_groups(outcomes) else ""


def why_ahead(rank: int, begun: Mapping[str, int], outcomes: Mapping[int, RankOutcome]) -> str:
    """A clause if `rank` has begun a collective that a rank has returned without, or else ""."""
    for other, outcome in outcomes.items():
        for group in begun.keys() & (outcome.reply.groups if outcome.reply else ()):
            tally = outcome.tallies.get(group)
            count = tally.collectives if tally else 0
            if not count and (tally is None or tally.partial):  # torch's count has messages too.
                count = outcome.entered.get(group, 0)
            if count < begun[group]:
                return f"rank {rank} had begun a collective that rank {other} never will"
    return ""


def how_it_failed(result: CallResult | None) -> str:
    """A clause for the cause of a re-formation. `result` is None if the call was cancelled."""
    if result is None:
        return "a call was cancelled"
    if result.kind is ResultKind.TIMED_OUT:
        return "a call timed out"
    return f"a call failed ({result.message.splitlines()[0][:_MAX_SUMMARY]})"


def _interrupted_among_messages(outcome: RankOutcome) -> bool:
    reply = outcome.reply
    interrupted = reply is None or (reply.result is None and reply.raised is None)
    return interrupted and any(each.used and each.routes != {} for each in outcome.tallies.values())
