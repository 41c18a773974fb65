"""Finds the root cause of a broken epoch, and says whether it counts toward `maxRestarts`.

When one rank fails, the others fail too, with peer errors such as a closed connection. Those are
blamed only if no cause shows itself. All functions here are pure: `epoch` gathers the evidence.

To add a kind of failure, put its reason in `COUNTS_AS_RESTART`, recognize it in the function named
in the comment above that reason, and describe it in `docs/troubleshooting.md`. Mind that:

- A process whose log shows a peer error is set aside first, by `_failed_from_peer`.
- `failOnExitCodes` applies only to reasons that count.
- An exception in a call is no failure of the epoch. `sequencing/policy.py` reports it.
"""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum

from kubecollective_worker.backends.error_text import is_peer_error, is_timeout
from kubecollective_worker.contracts.errors import FormationError
from kubecollective_worker.contracts.heartbeat import RankExit, RankStack
from kubecollective_worker.contracts.protocol import (
    DEVICE_FAILED,
    MAX_LOG_TAIL,
    MAX_MESSAGE,
    SLOW_FABRIC,
    STOP_FAILED,
    DesiredPod,
    FailureReport,
)
from kubecollective_worker.contracts.ranks import name_ranks
from kubecollective_worker.contracts.text import plain
from kubecollective_worker.fabric.findings import SlowNode, rate

RENDEZVOUS_TIMEOUT = "RendezvousTimeout"

#: Every reason that a coordinator reports, and whether it counts toward `maxRestarts`. Those that
#: do not are infrastructure failures, which are retried until the infrastructure is mended.
COUNTS_AS_RESTART = {
    # From a pod's health, in `_diagnose_pod`.
    "AgentLost": True,
    "PodDeleted": False,
    "PodLost": True,
    "PodUnreachable": True,
    # From how a rank's process ended, in `_exit_reason`.
    "ExitedEarly": True,
    "NonZeroExit": True,
    "OOMKilled": True,
    "RankCrashed": True,
    "RankDied": True,
    "RankStopped": True,
    "SizeMismatch": True,
    # From the ranks' stacks, in `_diagnose_hang`.
    "Hang": True,
    # From a step that took too long, in `step_timeout`, or measured too little, in `slow_fabric`.
    RENDEZVOUS_TIMEOUT: False,
    SLOW_FABRIC: False,
    # From a `FormationError` that a rank raised, in `step_error`. A reason not listed here counts.
    "ActorFailed": True,
    DEVICE_FAILED: True,
    "NoCUDA": False,
    "NoTorch": False,
    "RendezvousFailed": False,
    STOP_FAILED: False,
    "VerificationFailed": False,
}

#: Faults of the platform or of kubecollective. They name a pod and its node, but no rank.
_OF_A_POD = ("AgentLost", "PodDeleted", "PodLost", "PodUnreachable", STOP_FAILED)

_ABORTED = 128 + signal.SIGABRT
_FATAL = re.compile(r"^Fatal Python error: (.*)$", re.MULTILINE)
_SIZE_MISMATCH = re.compile(r"op\.preamble\.length <= op\.nbytes\.? ?(\d+ vs \d+)?")
_NAMED_RANKS = 8


class PodHealth(Enum):
    """A worker pod's state, as its agent's heartbeats show it."""

    HEALTHY = "healthy"
    #: Kubernetes is stopping the pod: a deletion, an eviction or a preemption.
    DRAINING = "draining"
    #: The connection to the agent broke.
    LOST = "lost"
    #: The agent's process died, in a container that still runs.
    AGENT_LOST = "agent lost"
    #: The agent's heartbeats stopped.
    UNREACHABLE = "unreachable"


@dataclass(frozen=True)
class PodEvidence:
    pod: DesiredPod
    health: PodHealth = PodHealth.HEALTHY
    exits: tuple[RankExit, ...] = ()
    log_tail: str = ""


@dataclass(frozen=True)
class StepError:
    """A rank refused a step of the formation, or did not finish it in time."""

    #: None if no single rank is at fault.
    rank: int | None
    reason: str
    message: str
    details: str = ""


@dataclass(frozen=True)
class Evidence:
    """All that is known of a broken epoch so far."""

    role: str
    #: In rank order.
    pods: Sequence[PodEvidence]
    error: StepError | None = None
    #: Where each rank is, if a collective has made no progress for `hang_seconds`.
    hung: Sequence[RankStack] = ()
    hang_seconds: float = 0.0
    #: Whether the user's code has been started.
    launched: bool = True

    @property
    def exits(self) -> list[RankExit]:
        """The ranks' exits in order of time, without those that the agents brought about."""
        exits = (exit for pod in self.pods for exit in pod.exits if not exit.stopped_by_agent)
        return sorted(exits, key=lambda exit: exit.time)


@dataclass(frozen=True)
class Diagnosis:
    failure: FailureReport
    #: Whether the blamed rank's process is certainly gone.
    process_lost: bool = False
    #: A pod was only slow, and none of the user's work was lost.
    harmless: bool = False

    @property
    def counts_as_restart(self) -> bool:
        return not self.harmless and COUNTS_AS_RESTART.get(self.failure.reason, True)


def certain_cause(evidence: Evidence) -> Diagnosis | None:
    """The cause, if no evidence that is still on its way could explain it."""
    for health in (PodHealth.DRAINING, PodHealth.LOST, PodHealth.AGENT_LOST):
        if pod := next((p for p in evidence.pods if p.health is health), None):
            return _diagnose_pod(evidence, pod)
    causes = (exit for exit in evidence.exits if exit.code != 0 and not _failed_from_peer(exit))
    if exit := next(causes, None):
        return _diagnose_exit(evidence, exit)
    if pod := next((p for p in evidence.pods if p.health is PodHealth.UNREACHABLE), None):
        return _diagnose_pod(evidence, pod)
    return None


def only_peer_errors(evidence: Evidence) -> bool:
    """Whether there are peer errors, which point at a cause that has not shown itself yet."""
    if evidence.error and is_peer_error(evidence.error.message):
        return True
    return any(_failed_from_peer(exit) for exit in evidence.exits)


def timed_out(evidence: Evidence) -> bool:
    """Whether a rank ended because torch's own timeout came before ours. That is a hang too."""
    return any(is_timeout(exit.log_tail) for exit in evidence.exits if exit.code != 0)


def likeliest_cause(evidence: Evidence) -> Diagnosis | None:
    """The best explanation once every pod has answered. None if nothing went wrong."""
    if found := certain_cause(evidence):
        return found
    if evidence.hung:
        return _diagnose_hang(evidence)
    if any(exit.stopped_by_agent for pod in evidence.pods for exit in pod.exits):
        return None  # An agent stopped the job, because it had lost its coordinator.
    if failed := [exit for exit in evidence.exits if exit.code != 0]:
        early = [exit for exit in evidence.exits if exit.code == 0]
        return _diagnose_exit(evidence, (early or failed)[0])
    if error := evidence.error:
        failure = _failure(evidence, error.rank, error.reason, error.message, error.details)
        return Diagnosis(failure, process_lost=error.reason == DEVICE_FAILED)
    return None


def step_error(rank: int, cause: BaseException, details: str) -> StepError:
    """Describe the exception with which a call to a rank failed."""
    if isinstance(cause, FormationError):
        return StepError(rank, cause.reason, cause.message, cause.details)
    return StepError(rank, "RankDied", f"its process failed: {type(cause).__name__}", details)


def agent_error(rank: int, cause: BaseException, details: str) -> StepError:
    """Describe the exception with which a call to the agent of a rank's pod failed."""
    if isinstance(cause, FormationError):
        return step_error(rank, cause, details)
    what = f"the agent that monitors its ranks failed: {type(cause).__name__}"
    return StepError(rank, "AgentLost", what, details)


def step_timeout(late: Sequence[int], seconds: float) -> StepError:
    """Describe a step that the `late` ranks did not finish in time."""
    # Ranks wait for each other, so among several late ones the first is not the cause.
    message = f"{name_ranks(late)} had not finished after {seconds:g} s"
    return StepError(None if late[1:] else late[0], RENDEZVOUS_TIMEOUT, message)


def slow_fabric(bandwidth: int, least: int, slow: SlowNode | None) -> StepError:
    """Describe a bus bandwidth below the least that the spec accepts."""
    message = (
        f"the bus bandwidth is {rate(bandwidth)}, below the {rate(least)} of "
        f"verification.minBusBandwidth. {slow or 'No node stands out'}"
    )
    return StepError(slow.rank if slow else None, SLOW_FABRIC, message)


def _failed_from_peer(exit: RankExit) -> bool:
    """Whether the process ended only because a peer went away, or kept it waiting."""
    if exit.frozen or exit.out_of_memory or exit.subreaper_killed or exit.code == 0:
        return False
    if is_timeout(exit.log_tail) and exit.code in (1, _ABORTED):
        return True
    if exit.code is None:
        aborted = _FATAL.findall(exit.log_tail) == ["Aborted"]
        return aborted and is_peer_error(exit.log_tail) and not _SIZE_MISMATCH.search(exit.log_tail)
    return (exit.code < 128 or exit.code == _ABORTED) and is_peer_error(exit.log_tail)


def _diagnose_pod(evidence: Evidence, pod: PodEvidence) -> Diagnosis:
    reason, what = {
        PodHealth.DRAINING: ("PodDeleted", "it was told to stop"),
        PodHealth.LOST: ("PodLost", "its container ended"),
        PodHealth.AGENT_LOST: ("AgentLost", "the agent that monitors its ranks died"),
        PodHealth.UNREACHABLE: ("PodUnreachable", "it stopped answering"),
    }[pod.health]
    silent = pod.health is PodHealth.UNREACHABLE
    return Diagnosis(
        _failure(evidence, pod.pod.first_rank, reason, what, pod.log_tail),
        process_lost=not silent,
        harmless=silent and not evidence.launched,
    )


def _diagnose_exit(evidence: Evidence, exit: RankExit) -> Diagnosis:
    reason, what = _exit_reason(exit)
    failure = _failure(evidence, exit.rank, reason, what, exit.log_tail)
    return Diagnosis(replace(failure, exit_code=exit.code), process_lost=True)


def _exit_reason(exit: RankExit) -> tuple[str, str]:
    """The reason, and the message that goes with it."""
    if exit.subreaper_killed:
        return "AgentLost", "the process that supervises one of its ranks was killed"
    if exit.frozen:
        return "RankStopped", "its process was stopped by a signal, and did not continue"
    if exit.out_of_memory:
        return "OOMKilled", "its container ran out of memory, and the kernel killed it"
    if mismatch := _SIZE_MISMATCH.search(exit.log_tail):
        sizes = f" ({mismatch[1]} bytes)" if mismatch[1] else ""
        return "SizeMismatch", f"a peer sent it a larger tensor than it expected{sizes}"
    if exit.code is None:
        if fatal := _FATAL.search(exit.log_tail):
            return "RankCrashed", f"its process crashed: {fatal[1]}"
        return "RankDied", "its process was killed, or exited"
    if exit.code == 0:
        return "ExitedEarly", "it exited with 0 while other ranks were in a collective with it"
    if exit.code - 128 in set(signal.Signals):
        return "RankDied", f"its process was ended by {signal.Signals(exit.code - 128).name}"
    return "NonZeroExit", f"it exited with {exit.code}"


def _diagnose_hang(evidence: Evidence) -> Diagnosis:
    """Blame the ranks that others wait for, and first those that themselves wait for nobody."""
    gave_up = {exit.rank for exit in evidence.exits if _failed_from_peer(exit)}
    ranks = {rank.rank: rank for rank in evidence.hung if rank.rank not in gave_up}
    groups = {name: members for rank in evidence.hung for name, members in rank.waiting_in.items()}
    missing = {
        member
        for name, members in groups.items()
        for member in members
        if member in ranks and name not in ranks[member].waiting_in
    }
    absent = sorted(rank for rank in missing if not ranks[rank].waiting_in) or sorted(missing)
    what = f"a collective made no progress for {evidence.hang_seconds:g} s"
    if timed_out(evidence):
        what, absent = "a collective timed out", absent if groups else sorted(ranks)
    if not absent:
        what += ", though every rank entered it. Check the network, and that the ranks agree on it"
        return Diagnosis(_failure(evidence, None, "Hang", what, ""))
    lines = [f"rank {rank} at {ranks[rank].line}" for rank in absent[:_NAMED_RANKS]]
    if len(absent) > _NAMED_RANKS:
        lines.append(f"and {len(absent) - _NAMED_RANKS} more")
    what += f". These did not enter it: {'; '.join(lines)}"
    return Diagnosis(_failure(evidence, absent[0], "Hang", what, ranks[absent[0]].log_tail))


def _failure(
    evidence: Evidence, rank: int | None, reason: str, what: str, log: str
) -> FailureReport:
    if rank is None:
        return FailureReport(reason, _message(f"Role {evidence.role}", what), evidence.role)
    pod = [pod.pod for pod in evidence.pods if pod.pod.first_rank <= rank][-1]
    place = f"{pod.name} on node {pod.node}" if pod.node else pod.name
    of_pod = reason in _OF_A_POD
    return FailureReport(
        reason=reason,
        message=_message(f"Pod {place}" if of_pod else f"Rank {rank} in pod {place}", what),
        role=evidence.role,
        rank=None if of_pod else rank,
        pod=pod.name,
        node=pod.node,
        log_tail=plain(log)[-MAX_LOG_TAIL:],
    )


def _message(subject: str, what: str) -> str:
    return plain(f"{subject}: {what}")[:MAX_MESSAGE]
