"""A rank's training steps and memory, on their way from the rank to the coordinator."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

#: Set to 0, it turns the counting of steps off.
TRACKING_VARIABLE = "KUBECOLLECTIVE_PROGRESS"
#: Tells a job's script the last step at which an earlier attempt saved.
SAVED_STEP_VARIABLE = "KUBECOLLECTIVE_SAVED_STEP"

MAX_PROFILED_RANKS = 16
MAX_PROFILE_SECONDS = 60.0
MAX_PROFILE_PATIENCE = 300.0
#: The traces of one profile, compressed. Each rank gets an equal share.
MAX_PROFILE_BYTES = 32 << 20


class CollectiveSeconds(NamedTuple):
    """For how long in each of its latest steps a rank had an unfinished collective."""

    lower_quartile: float
    median: float
    upper_quartile: float
    #: The median length of those steps, and when the last of them ended.
    step: float
    time: float


class Steps(NamedTuple):
    """What one rank has counted. Times are seconds since 1970."""

    #: The steps that were done before it began, as in a checkpoint.
    resumed_at: int
    #: The steps that are done, with those.
    step: int
    #: When its first step began, and when its latest ended.
    began: float
    time: float
    #: The median of its latest steps. 0 until it has done two.
    step_seconds: float = 0.0
    #: The time in all of its steps, without the pauses between them.
    training_seconds: float = 0.0
    #: The last step after which it wrote something with `torch.save`.
    saved_step: int = 0
    #: None until it has been measured, or if the backend cannot tell.
    collectives: CollectiveSeconds | None = None
    #: The bytes that torch has reserved on its GPU.
    gpu_memory: int = 0
    #: When `saved_step` ended.
    saved_time: float = 0.0
    #: The step of the latest snapshot that is known to be whole. 0 for none.
    snapshot_step: int = 0
    #: The process that has made them.
    pid: int = 0


class RankProgress(NamedTuple):
    rank: int
    #: The resident bytes of its process.
    memory: int
    #: None until its first step.
    steps: Steps | None


class JobEnd(NamedTuple):
    """What is left in one pod of a job that has stopped."""

    progress: tuple[RankProgress, ...] = ()
    #: By rank, the end of its output.
    log_tails: tuple[tuple[int, bytes], ...] = ()


class SampledLine(NamedTuple):
    """A line of code on the stack of a rank's main thread."""

    #: The file and the line's number, as in "/code/data.py:88".
    place: str
    #: Its share of the time, with the functions that it calls.
    share: float
    depth: int
    is_users: bool


def is_tracked(environment: Mapping[str, str]) -> bool:
    return environment.get(TRACKING_VARIABLE) != "0"


def profile_refusal(seconds: float, ranks: Collection[int], world_size: int) -> str:
    """Say why such a profile is not recorded, or nothing if it is."""
    if not 0 < seconds <= MAX_PROFILE_SECONDS:
        return f"a profile lasts for more than 0 and at most {MAX_PROFILE_SECONDS:g} s"
    if not 0 < len(ranks) <= MAX_PROFILED_RANKS:
        return f"a profile has 1 to {MAX_PROFILED_RANKS} ranks, not {len(ranks)}"
    if unknown := [rank for rank in ranks if not 0 <= rank < world_size]:
        return f"there is no rank {unknown[0]}: the ranks are 0 to {world_size - 1}"
    return ""


def profile_patience(step_seconds: float) -> float:
    """How long a profile waits for a step to end."""
    return min(15 + 3 * step_seconds, MAX_PROFILE_PATIENCE)


def profile_time_limit(seconds: float, patience: float) -> float:
    """How long a profile may take in all: it waits for two steps' ends, and writes its trace."""
    return seconds + 2 * patience + 180
