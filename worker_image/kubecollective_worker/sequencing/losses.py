"""The sentences that tell a caller what its ranks have lost, and why."""

from __future__ import annotations

from dataclasses import replace

from kubecollective_worker.contracts.calls import CallResult, Keeping, RankException
from kubecollective_worker.sequencing.interface import EpochEnd, Formation

_ON_FORMED = "or have group.on_formed(rebuild) do that each time"
STATE = (
    "ctx.state and the actor instances are lost on some ranks or all: set them up again, "
    f"{_ON_FORMED}"
)
_REBUILD = (
    f"Build again whatever holds one, such as a DDP or FSDP model or a device mesh, {_ON_FORMED}."
)
_NEW_STEP = "DDP and FSDP2 models lose their gradients: begin the step again"
MID_STEP = f"It failed inside a forward or backward pass, so {_NEW_STEP}."
UNEVEN_STEPS = (
    "Only some ranks had finished their optimizer's step, so if they train one model, their "
    "weights disagree: load a checkpoint."
)
_MAY_LOSE = "may lose their process groups, and on NCCL also their processes and ctx.state"
#: For a caller who cannot wait to learn whether the ranks are in step.
UNDECIDED = f"Unless all ranks now stop, having begun the same collectives, they {_MAY_LOSE}."


def with_note(result: CallResult, note: str) -> CallResult:
    return replace(result, message=f"{result.message}\n{note}") if note else result


def of_epoch(epoch_end: EpochEnd | None, cause: str, keeping: Keeping | None = None) -> str:
    """What is lost with an epoch. `epoch_end` is None if it is about to end.

    `cause` is a clause. If it is empty, the call did not end the epoch, and `epoch_end` says why.
    `keeping` is that of the next epoch, if that has formed.
    """
    because = cause and f", because {cause}"
    if epoch_end and not cause:
        because = the_cause(epoch_end.failure.message if epoch_end.failure else epoch_end.cause)
    if epoch_end is None:
        return f"The ranks {_MAY_LOSE}{because}."
    if epoch_end.state_lost:
        return f"The ranks get new processes{because}. {STATE}."
    return of_groups(epoch_end, because, keeping)


def of_groups(epoch_end: EpochEnd, because: str = "", keeping: Keeping | None = None) -> str:
    """What becomes of the process groups, in ranks that keep their processes."""
    if keeping.kept if keeping else epoch_end.may_keep_groups:
        return (
            f"The ranks connect again{because}. They keep their process groups and their models"
            f"{'' if keeping else ' if they can'}, but {_NEW_STEP}."
        )
    return f"The ranks have lost their process groups{because}. {_how_to_rebuild(keeping)}"


def _how_to_rebuild(keeping: Keeping | None) -> str:
    return f"{_REBUILD} {UNEVEN_STEPS}" if keeping and keeping.uneven_steps else _REBUILD


def behind(error: RankException, formation: Formation) -> str:
    """The earlier loss that this error comes from, or "" if there is none."""
    if error.lost_group and formation.cause:
        return (
            "It used a process group that no longer exists. The ranks last formed again in epoch "
            f"{formation.epoch}{the_cause(formation.cause)}. {_how_to_rebuild(formation.keeping)}"
        )
    if error.missing_state and formation.state_cause:
        return (
            "Some ranks or all got new processes, and so an empty ctx.state, in epoch "
            f"{formation.state_epoch}{the_cause(formation.state_cause)}. Set it up again, "
            f"{_ON_FORMED}."
        )
    return ""


def the_cause(cause: str) -> str:
    return cause and f" (the cause: {cause})"
