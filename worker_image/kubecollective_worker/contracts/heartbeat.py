"""What a pod's agent tells the coordinator."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class RankExit:
    """A rank's process has ended, or is frozen."""

    rank: int
    pid: int
    #: Seconds since 1970, by the pod's clock.
    time: float
    #: Known for a job's process. Only Ray sees the exit code of an actor.
    code: int | None = None
    out_of_memory: bool = False
    frozen: bool = False
    #: The agent stopped it, so its exit code says nothing of the job.
    stopped_by_agent: bool = False
    log_tail: str = ""
    #: Our own process above the job's was killed, so the job's exit code is not known.
    subreaper_killed: bool = False


@dataclass(frozen=True)
class Heartbeat:
    """The state of a pod and its ranks."""

    #: Grows when the epoch, the exits or `draining` change.
    serial: int = 0
    #: The epoch whose processes the agent is watching.
    epoch: int = 0
    exits: tuple[RankExit, ...] = ()
    #: Kubernetes has asked the pod to stop.
    draining: bool = False
    #: The longest that a rank has waited in one collective.
    stalled_seconds: float = 0.0
    #: The end of the log of the pod's first rank, in case this heartbeat is the pod's last.
    log_tail: str = ""


@dataclass(frozen=True)
class RankStack:
    """One rank's stack, and the collectives that it waits in."""

    rank: int
    #: The main thread's stack, outermost first.
    stack: str = ""
    #: The innermost line of the user's own code.
    line: str = ""
    #: The process groups in which it has an unfinished collective, each with its members.
    waiting_in: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    log_tail: str = ""
