"""Names the first cause of a broken formation, and not its victims. All of it is pure."""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum

from kubecollective_worker.backends.error_text import is_peer_error, is_timeout
from kubecollective_worker.contracts.heartbeat import RankExit, RankStack
from kubecollective_worker.contracts.protocol import (
    DEVICE_FAILED,
    MAX_LOG_TAIL,
    MAX_MESSAGE,
    SLOW_FABRIC,
    DesiredPod,
    FailureReport,
)

_ABORTED = 128 + signal.SIGABRT
_FATAL = re.compile(r"^Fatal Python error: (.*)$", re.MULTILINE)
_SIZE_MISMATCH = re.compile(r"op\.preamble\.length <= op\.nbytes\.? ?(\d+ vs \d+)?")
#: Errors of the place, not of the work. The group waits for the place to be mended.
_UNCHARGED = (
    "NoCUDA",
    "NoTorch",
    "RendezvousFailed",
    "RendezvousTimeout",
    "VerificationFailed",
    SLOW_FABRIC,
)
_NAMED_RANKS = 8


class Presence(Enum):
    PRESENT = "present"
    #: Kubernetes is stopping the pod: a deletion, an eviction or a preemption.
    LEAVING = "leaving"
    #: The connection to the agent broke.
    LOST = "lost"
    #: The agent's heartbeats stopped.
    SILENT = "silent"


@dataclass(frozen=True)
class PodEvidence:
    pod: DesiredPod
    presence: Presence = Presence.PRESENT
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
    role: str
    #: In rank order.
    pods: Sequence[PodEvidence]
    error: StepError | None = None
    #: Where each rank is, if a collective has made no progress for `hang_seconds`.
    hung: Sequence[RankStack] = ()
    hang_seconds: float = 0.0

    @property
    def exits(self) -> list[RankExit]:
        """In order of time, without those that the agents brought about."""
        exits = (exit for pod in self.pods for exit in pod.exits if not exit.halted)
        return sorted(exits, key=lambda exit: exit.time)


@dataclass(frozen=True)
class Diagnosis:
    failure: FailureReport
    charge: bool = True
    #: Whether the blamed rank's process is certainly gone.
    process_lost: bool = False


def certain(evidence: Evidence) -> Diagnosis | None:
    """The cause, if no evidence that is still on its way could explain it."""
    for presence in (Presence.LEAVING, Presence.LOST):
        if pod := next((p for p in evidence.pods if p.presence is presence), None):
            return _pod_verdict(evidence, pod)
    causes = (exit for exit in evidence.exits if exit.code != 0 and not _is_victim(exit))
    if exit := next(causes, None):
        return _exit_verdict(evidence, exit)
    if pod := next((p for p in evidence.pods if p.presence is Presence.SILENT), None):
        return _pod_verdict(evidence, pod)
    return None


def only_victims(evidence: Evidence) -> bool:
    """Whether the evidence points at a cause that has not shown itself yet."""
    echoed = evidence.error is not None and is_peer_error(evidence.error.message)
    return echoed or any(_is_victim(exit) for exit in evidence.exits)


def timed_out(evidence: Evidence) -> bool:
    """Whether a rank ended because torch's own timeout came before ours. That is a hang too."""
    return any(is_timeout(exit.log_tail) for exit in evidence.exits if exit.code != 0)


def likeliest(evidence: Evidence) -> Diagnosis | None:
    """The best explanation once every pod has been heard. None if nothing went wrong."""
    if verdict := certain(evidence):
        return verdict
    if evidence.hung:
        return _hang_verdict(evidence)
    if any(exit.halted for pod in evidence.pods for exit in pod.exits):
        return None  # The job stopped itself, because it had heard nothing from the coordinator.
    if failed := [exit for exit in evidence.exits if exit.code != 0]:
        early = [exit for exit in evidence.exits if exit.code == 0]
        return _exit_verdict(evidence, (early or failed)[0])
    if error := evidence.error:
        failure = _failure(evidence, error.rank, error.reason, error.message, error.details)
        return Diagnosis(failure, error.reason not in _UNCHARGED, error.reason == DEVICE_FAILED)
    return None


def _is_victim(exit: RankExit) -> bool:
    if exit.frozen or exit.out_of_memory or exit.code == 0:
        return False
    if is_timeout(exit.log_tail) and exit.code in (1, _ABORTED):
        return True
    if exit.code is None:
        aborted = _FATAL.findall(exit.log_tail) == ["Aborted"]
        return aborted and is_peer_error(exit.log_tail) and not _SIZE_MISMATCH.search(exit.log_tail)
    return (exit.code < 128 or exit.code == _ABORTED) and is_peer_error(exit.log_tail)


def _pod_verdict(evidence: Evidence, pod: PodEvidence) -> Diagnosis:
    reason, what = {
        Presence.LEAVING: ("PodDeleted", "its pod was told to stop"),
        Presence.LOST: ("PodLost", "its pod's container ended"),
        Presence.SILENT: ("PodUnreachable", "its pod stopped answering"),
    }[pod.presence]
    return Diagnosis(
        _failure(evidence, pod.pod.first_rank, reason, what, pod.log_tail),
        charge=pod.presence is not Presence.LEAVING,
        process_lost=pod.presence is not Presence.SILENT,
    )


def _exit_verdict(evidence: Evidence, exit: RankExit) -> Diagnosis:
    reason, what = _describe(exit)
    failure = _failure(evidence, exit.rank, reason, what, exit.log_tail)
    return Diagnosis(replace(failure, exit_code=exit.code), process_lost=True)


def _describe(exit: RankExit) -> tuple[str, str]:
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


def _hang_verdict(evidence: Evidence) -> Diagnosis:
    """Blame the ranks that others wait for, and first those that themselves wait for nobody."""
    gave_up = {exit.rank for exit in evidence.exits if _is_victim(exit)}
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
        return FailureReport(reason, f"Role {evidence.role}: {what}", evidence.role)
    pod = [pod.pod for pod in evidence.pods if pod.pod.first_rank <= rank][-1]
    return FailureReport(
        reason=reason,
        message=_storable(f"Rank {rank} in pod {pod.name} on node {pod.node}: {what}")[
            :MAX_MESSAGE
        ],
        role=evidence.role,
        rank=rank,
        pod=pod.name,
        node=pod.node,
        log_tail=_storable(log)[-MAX_LOG_TAIL:],
    )


def _storable(text: str) -> str:
    """Escape what UTF-8 cannot hold, such as the name of a file in another encoding."""
    return text.encode(errors="backslashreplace").decode()
