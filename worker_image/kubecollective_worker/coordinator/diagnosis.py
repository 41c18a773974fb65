"""Finds the root cause of a broken epoch, and says whether it counts toward `maxRestarts`.

When one rank fails, the others fail too, with peer errors such as a closed connection. Those are
blamed only if no cause shows itself. All functions here are pure: `epoch` gathers the evidence.

To add a kind of failure, put its reason in `COUNTS_AS_RESTART`, recognize it in the function named
in the comment above that reason, and describe it in `docs/troubleshooting.md`. Mind that:

- Each pod's agent says whether a process only lost a peer, in `rank/exit_fault.py`.
- `failOnExitCodes` applies only to reasons that count.
- An exception in a call is no failure of the epoch. `sequencing/policy.py` reports it.
"""

from __future__ import annotations

import re
from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property

from kubecollective_worker.backends.error_text import SIZE_MISMATCH, is_peer_error
from kubecollective_worker.contracts.errors import FormationError
from kubecollective_worker.contracts.heartbeat import Fault, RankExit, RankStack
from kubecollective_worker.contracts.protocol import (
    DEVICE_FAILED,
    MAX_LOG_TAIL,
    MAX_MESSAGE,
    NO_PROGRESS,
    SLOW_FABRIC,
    STOP_FAILED,
    WRONG_LAUNCHER,
    WRONG_VALUES,
    DesiredPod,
    FailureReport,
)
from kubecollective_worker.contracts.ranks import name_ranks
from kubecollective_worker.contracts.text import plain
from kubecollective_worker.coordinator import hangs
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
    # From a launcher's own note, in `_diagnose_exit`. It is final.
    WRONG_LAUNCHER: True,
    # From the ranks' stacks, in `hang` and `late_actors`.
    "Hang": True,
    # From `stalls.py`, in `stall`.
    NO_PROGRESS: True,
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
    WRONG_VALUES: False,
}

#: Faults of the platform or of kubecollective. They name a pod and its node, but no rank.
_OF_A_POD = ("AgentLost", "PodDeleted", "PodLost", "PodUnreachable", STOP_FAILED)

_FATAL = re.compile(r"^Fatal Python error: (.*)$", re.MULTILINE)
_NAMED_NODES = 16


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
    #: By rank, what a verification found.
    wrong_values: Mapping[int, str] = field(default_factory=dict)
    #: The ranks of a job that have left their process groups, but have not exited.
    leaving: Sequence[RankStack] = ()
    elastic: bool = False

    @cached_property
    def exits(self) -> list[RankExit]:
        """The ranks' exits, without those that the agents brought about."""
        return [exit for pod in self.pods for exit in pod.exits if not exit.stopped_by_agent]

    def failed(self, *faults: Fault) -> list[RankExit]:
        return [exit for exit in self.exits if exit.code != 0 and exit.fault in faults]

    def pod_of(self, rank: int) -> DesiredPod:
        return self.pods[bisect(self.pods, rank, key=lambda pod: pod.pod.first_rank) - 1].pod


@dataclass(frozen=True)
class Diagnosis:
    failure: FailureReport
    #: Whether the blamed rank's process is certainly gone.
    process_lost: bool = False
    #: A pod fell silent before the user's work began, or in a role that expects to lose pods.
    harmless: bool = False

    @property
    def counts_as_restart(self) -> bool:
        return not self.harmless and COUNTS_AS_RESTART.get(self.failure.reason, True)


def certain_cause(evidence: Evidence) -> Diagnosis | None:
    """The cause, if no evidence that is still on its way could explain it."""
    if evidence.wrong_values:
        return _diagnose_wrong_values(evidence)
    for health in (PodHealth.DRAINING, PodHealth.LOST, PodHealth.AGENT_LOST):
        if pod := next((p for p in evidence.pods if p.health is health), None):
            return _diagnose_pod(evidence, pod)
    own = evidence.failed(Fault.OWN)
    if killed := [exit for exit in own if exit.code is None or exit.signal]:
        return _diagnose_exit(evidence, _first(killed))
    if pod := next((p for p in evidence.pods if p.health is PodHealth.UNREACHABLE), None):
        return _diagnose_exit(evidence, _first(own)) if own else _diagnose_pod(evidence, pod)
    return None


def only_peer_errors(evidence: Evidence) -> bool:
    """Whether all that has failed points at a cause that has not shown itself yet."""
    if evidence.failed(Fault.OWN):
        return False
    if evidence.error and is_peer_error(evidence.error.message):
        return True
    return bool(evidence.failed(*Fault))


def timed_out(evidence: Evidence) -> bool:
    """Whether a rank ended because torch's own timeout came before ours. That is a hang too."""
    return bool(evidence.failed(Fault.TIMEOUT))


def likeliest_cause(evidence: Evidence) -> Diagnosis | None:
    """The best explanation once every pod has answered. None if nothing went wrong."""
    if found := certain_cause(evidence):
        return found
    if own := evidence.failed(Fault.OWN):
        return _diagnose_exit(evidence, _first(own))
    if evidence.hung:
        hung = _collective_hang(evidence)
        # On NCCL, a rank that waits for one that has exited may get no error.
        if early := [exit for exit in _clean_exits(evidence) if exit.rank == hung.rank]:
            return _diagnose_exit(evidence, early[0])
        return _diagnose_step(evidence, hung)
    if any(exit.stopped_by_agent for pod in evidence.pods for exit in pod.exits):
        return None  # An agent stopped the job, because it had lost its coordinator.
    if evidence.failed(*Fault):
        return _diagnose_peer_errors(evidence)
    return _diagnose_step(evidence, evidence.error) if evidence.error else None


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


def with_missing_ranks(timeout: StepError, stacks: Sequence[RankStack]) -> StepError:
    """Add to a step's timeout the ranks that the others were waiting for, if there are any."""
    missing = _missing(stacks)
    return replace(hang(timeout.message, missing), reason=timeout.reason) if missing else timeout


def hang(what: str, missing: Sequence[RankStack]) -> StepError:
    """Describe a wait for ranks that did not come."""
    blamed = hangs.to_blame(missing)
    message = f"{what}. These did not enter it: {hangs.where(blamed)}"
    return StepError(blamed[0].rank, "Hang", message, blamed[0].log_tail)


def stall(seconds: float, stacks: Sequence[RankStack]) -> StepError:
    """Describe a job that does nothing. It is a hang if some ranks wait for others."""
    what = f"no rank has ended a step or begun a collective for {seconds:g} s"
    if missing := _missing(stacks):
        return hang(f"{what}, and some wait in one", missing)
    details = hangs.distinct_stacks(stacks, MAX_LOG_TAIL)
    return StepError(None, NO_PROGRESS, f"{what}: {hangs.places(stacks)}", details)


def late_actors(
    late: Sequence[int], stacks: Sequence[RankStack], seconds: float, others_ready: bool
) -> StepError:
    """Describe constructors, or `on_formed` methods, that have not returned in time."""
    when = f"{seconds:g} s after the others" if others_ready else f"after {seconds:g} s"
    message = f"the actor of {name_ranks(late)} was not ready {when}"
    if not (blamed := hangs.to_blame(stacks)):
        return StepError(late[0], "Hang", message)
    message += f": {hangs.where(blamed)}"
    return StepError(blamed[0].rank, "Hang", message, blamed[0].log_tail)


def slow_fabric(bandwidth: int, least: int, slow: SlowNode | None) -> StepError:
    """Describe a bus bandwidth below the least that the spec accepts."""
    message = (
        f"the bus bandwidth is {rate(bandwidth)}, below the {rate(least)} of "
        f"verification.minBusBandwidth. {slow or 'No node stands out'}"
    )
    return StepError(slow.rank if slow else None, SLOW_FABRIC, message)


def _first(exits: Sequence[RankExit]) -> RankExit:
    """The one that began to fail first. Unless all have noted that, the one that ended first."""
    noted = all(exit.began for exit in exits)
    return min(exits, key=lambda exit: exit.began if noted and exit.began else exit.time)


def _clean_exits(evidence: Evidence) -> list[RankExit]:
    return [exit for exit in evidence.exits if exit.code == 0 and exit.fault is Fault.OWN]


def _diagnose_step(evidence: Evidence, error: StepError) -> Diagnosis:
    failure = _failure(evidence, error.rank, error.reason, error.message, error.details)
    return Diagnosis(failure, process_lost=error.reason == DEVICE_FAILED)


def _diagnose_wrong_values(evidence: Evidence) -> Diagnosis:
    """Name every rank that saw wrong values. A rank that only sent them may not be among those."""
    by_node: dict[str, list[int]] = {}
    for rank in sorted(evidence.wrong_values):
        by_node.setdefault(evidence.pod_of(rank).node, []).append(rank)
    first = min(evidence.wrong_values)
    what = evidence.wrong_values[first]
    if len(evidence.wrong_values) == 1:
        return Diagnosis(_failure(evidence, first, WRONG_VALUES, what, ""))
    places = [f"{name_ranks(ranks)} on node {node}" for node, ranks in by_node.items()]
    if len(places) > _NAMED_NODES:
        places[_NAMED_NODES:] = [f"ranks on {len(places) - _NAMED_NODES} more nodes"]
    what = f"on rank {first} {what}. Wrong values reached {'; '.join(places)}"
    failure = _failure(evidence, None, WRONG_VALUES, what, "")
    return Diagnosis(replace(failure, node=next(iter(by_node)) if len(by_node) == 1 else ""))


def _diagnose_peer_errors(evidence: Evidence) -> Diagnosis:
    """No rank has clearly failed by itself, so look for one that left the others."""
    if early := _clean_exits(evidence):
        return _diagnose_exit(evidence, _first(early))
    if evidence.leaving:
        stack = evidence.leaving[0]
        what = f"it left while other ranks were in a collective with it, and is at {stack.line}"
        return Diagnosis(_failure(evidence, stack.rank, "ExitedEarly", what, stack.log_tail), True)
    suspects = evidence.failed(Fault.UNCLEAR) or evidence.failed(*Fault)
    return _diagnose_exit(evidence, _first(suspects))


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
        harmless=silent and (evidence.elastic or not evidence.launched),
    )


def _diagnose_exit(evidence: Evidence, exit: RankExit) -> Diagnosis:
    if exit.refusal:
        return Diagnosis(_failure(evidence, None, WRONG_LAUNCHER, exit.refusal, ""), True)
    reason, what = _exit_reason(exit)
    if exit.error:
        what += f", after {exit.error}"
    if exit.fault is Fault.PEER:
        what += ". It was the first to lose a peer, and none failed before: check the network"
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
    if mismatch := SIZE_MISMATCH.search(exit.log_tail):
        sizes = f" ({mismatch[1]} bytes)" if mismatch[1] else ""
        return "SizeMismatch", f"a peer sent it a larger tensor than it expected{sizes}"
    if exit.code is None:
        if fatal := _FATAL.search(exit.log_tail):
            return "RankCrashed", f"its process crashed: {fatal[1]}"
        return "RankDied", "its process was killed, or exited"
    if exit.code == 0:
        return "ExitedEarly", "it exited with 0 while other ranks were in a collective with it"
    if exit.signal:
        return "RankDied", f"its process was ended by {exit.signal.name}"
    return "NonZeroExit", f"it exited with {exit.code}"


def _collective_hang(evidence: Evidence) -> StepError:
    gave_up = {exit.rank for exit in evidence.failed(Fault.PEER, Fault.TIMEOUT)}
    stacks = [stack for stack in evidence.hung if stack.rank not in gave_up]
    what = f"a collective made no progress for {evidence.hang_seconds:g} s"
    missing = _missing(stacks)
    if timed_out(evidence):
        what = "a collective timed out"
        if not any(stack.waiting_in or stack.join for stack in stacks):  # All who waited are gone.
            missing = [stack for stack in stacks if not stack.groups_begun] or stacks
    if missing:
        return hang(what, missing)
    what += ", though every rank entered it. Check the network, and that the ranks agree on it"
    return StepError(None, "Hang", what)


def _missing(stacks: Sequence[RankStack]) -> list[RankStack]:
    _, not_joined = hangs.missing_from_join(stacks) or (None, [])
    by_rank = {stack.rank: stack for stack in hangs.missing_from_collectives(stacks) + not_joined}
    return [by_rank[rank] for rank in sorted(by_rank)]


def _failure(
    evidence: Evidence, rank: int | None, reason: str, what: str, log: str
) -> FailureReport:
    if rank is None:
        message = _message(f"Role {evidence.role}", what)
        return FailureReport(reason, message, evidence.role, log_tail=plain(log)[-MAX_LOG_TAIL:])
    pod = evidence.pod_of(rank)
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
