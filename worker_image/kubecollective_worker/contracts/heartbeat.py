"""What a pod's agent tells the coordinator."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from signal import Signals

from kubecollective_worker.contracts.progress import RankProgress
from kubecollective_worker.contracts.ranks import Address

_SIGNALS_BY_EXIT_CODE = {128 + signal: signal for signal in Signals}


class Fault(str, Enum):
    """Whose fault it is that a process failed, as far as its own pod can tell."""

    #: Nothing points at another rank.
    OWN = "own"
    #: One of its collectives had not finished. That one has failed, or was only still running.
    UNCLEAR = "unclear"
    #: A peer went away.
    PEER = "peer"
    #: A peer kept it waiting until torch gave up.
    TIMEOUT = "timeout"

    @property
    def of_peer(self) -> bool:
        return self in (Fault.PEER, Fault.TIMEOUT)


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
    fault: Fault = Fault.OWN
    #: When a job's script began to fail or to exit, and with which exception, if it has noted that.
    began: float | None = None
    error: str = ""
    #: Why the job's launcher has not started its script.
    refusal: str = ""

    @property
    def signal(self) -> Signals | None:
        """The signal that ended a job's process."""
        return _SIGNALS_BY_EXIT_CODE.get(self.code or 0)


@dataclass(frozen=True)
class Heartbeat:
    """The state of a pod and its ranks."""

    #: Grows when the epoch, the exits, `draining`, `wrong_world` or `at_prompt` change.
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
    #: The longest that a rank has been in one `Join`.
    joining_seconds: float = 0.0
    #: How the world that a rank's job has made differs from the role's, if it does.
    wrong_world: str = ""
    progress: tuple[RankProgress, ...] = ()
    #: For how long no running rank has ended a step or begun a collective.
    idle_seconds: float = 0.0
    #: The agent's `time.monotonic` as it answered. The next lease counts from it.
    clock: float = 0.0
    #: Where the pod's store listens, if its role keeps snapshots.
    snapshot_store: Address | None = None
    #: The ranks that wait at a debugger's prompt.
    at_prompt: tuple[int, ...] = ()


@dataclass(frozen=True)
class Join:
    """A rank's call that creates a process group, and waits for other ranks to make it too."""

    #: For example "new_group".
    call: str
    #: The group's place among all that the ranks create, from 1.
    number: int
    members: Sequence[int]
    seconds: float


@dataclass(frozen=True)
class RankStack:
    """One rank's stack, and what it waits for."""

    rank: int
    #: The main thread's stack, outermost first.
    stack: str = ""
    #: The innermost line of the user's own code.
    line: str = ""
    #: The process groups in which it has an unfinished collective, each with its members.
    waiting_in: Mapping[str, Sequence[int]] = field(default_factory=dict)
    log_tail: str = ""
    join: Join | None = None
    #: How many process groups it has begun to create.
    groups_begun: int = 0
    #: A job's script has left its process groups of its own accord, but its command still runs.
    leaving: bool = False
