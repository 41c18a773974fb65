"""The messages between the operator and a coordinator.

The operator PUTs `Desired` and GETs `Report`, as JSON. The protocol only grows: a new field has a
default, and both ends ignore fields that they do not know, so an operator upgrade restarts no
group. This module imports only the standard library, because both ends share it.
"""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeVar

from kubecollective_worker.contracts.packages import PackageLock, PackagesReport, RolePins
from kubecollective_worker.contracts.runs import RunReport

T = TypeVar("T")

PORT = 8470
DESIRED_PATH = "/v1/desired"
REPORT_PATH = "/v1/report"
#: Takes `epoch`, and answers with that attempt's log, as `saved_logs` packs it.
LOG_PATH = "/v1/log"
#: For the kubelet's probe. It tells nothing, and is the only route that needs no token.
HEALTH_PATH = "/healthz"
#: The longest that a request for the next report waits.
REPORT_WAIT_SECONDS = 120
#: The longest that a job's ranks outlive their pod's contact with its coordinator. See `lease`.
LEASE_SECONDS = 30.0

#: The uid of a worker pod, which it puts on its Ray node.
POD_UID_LABEL = "kubecollective.io/pod-uid"
#: When that container started. It tells a restarted container from the one before it.
POD_STARTED_LABEL = "kubecollective.io/started"

#: The name that `BASH_ENV` has in a pod spec. The container's first process changes it back.
SAVED_BASH_ENV = "KUBECOLLECTIVE_BASH_ENV"

SLOW_FABRIC = "SlowFabric"
WRONG_VALUES = "WrongValues"
#: After these the same pods are not tried again, because a pass would only hide the fault.
NOT_RETRIED = (SLOW_FABRIC, WRONG_VALUES)
#: The reason of the one failure after which a process that still runs is of no more use.
DEVICE_FAILED = "DeviceFailed"
#: A process of an earlier epoch cannot be killed, so the next must not start.
STOP_FAILED = "StopFailed"
#: A job's launcher asks for other ranks than its role has. It would at every restart too.
WRONG_LAUNCHER = "WrongLauncher"
#: No rank of a job ends a step or begins a collective.
NO_PROGRESS = "NoProgress"

MAX_MESSAGE = 2000
MAX_LOG_TAIL = 4000
MAX_RECOVERIES = 20
MAX_FAILURES = 10
#: Of each role.
MAX_ATTEMPTS = 10
MAX_AVOIDED_NODES = 64
NO_RANK = -1
_NO_LOCK = PackageLock(stale=True)


@dataclass(frozen=True)
class DesiredPod:
    """A worker pod, and the first of the contiguous ranks that it holds."""

    name: str
    uid: str
    node: str
    #: `NO_RANK` in a role whose coordinator chooses the members.
    first_rank: int
    #: Only in such a role: as in `placement.Candidate`.
    location: tuple[str, ...] = ()


@dataclass(frozen=True)
class DesiredRole:
    name: str
    backend: str
    replicas: int
    ranks_per_pod: int
    gpus_per_pod: int = 0
    #: Fewer than `replicas` while some are missing, and more with spares.
    pods: tuple[DesiredPod, ...] = ()
    command: tuple[str, ...] = ()
    actor: str = ""
    default_process_group: bool = True
    #: From SIGTERM to SIGKILL, when its job is stopped on purpose. None for `grace_seconds`.
    stop_seconds: float | None = None
    #: The last step at which its job saved under an earlier coordinator.
    saved_step: int = 0
    preload: bool = False
    #: Whether the coordinator assigns the ranks. Otherwise the operator has, in `pods`.
    chooses_members: bool = False
    spares: int = 0
    #: 0 unless the role is elastic.
    min_replicas: int = 0
    replica_step: int = 1
    #: The length of its pods' lease, if it outlives them. At most `LEASE_SECONDS`.
    lease_seconds: float = 10
    #: The bytes that each pod has for snapshots. 0 for none.
    snapshot_memory: int = 0
    snapshot_copies: int = 1

    @property
    def outlives_pods(self) -> bool:
        """Whether it can go on after the loss of a pod, without waiting for a new one."""
        return bool(self.spares or self.min_replicas)


@dataclass(frozen=True)
class DesiredMember:
    """The ranks that one role contributes to a link."""

    role: str
    #: Empty for all of the role's ranks.
    ranks: tuple[int, ...] = ()


@dataclass(frozen=True)
class DesiredLink:
    name: str
    backend: str
    members: tuple[DesiredMember, ...]


@dataclass(frozen=True)
class Desired:
    """What the operator wants a coordinator to run."""

    #: The coordinator process that this is meant for. Another one refuses it.
    instance: str
    group: str
    roles: tuple[DesiredRole, ...]
    #: The epochs that this coordinator may use. The operator stores a grant before it sends it, so
    #: no epoch repeats, even one that a lost coordinator used and never reported.
    first_epoch: int
    epoch_limit: int
    #: `maxRestarts` is used up when `Report.charged` reaches this. The next failure is final.
    charge_limit: int = 3
    max_restarts: int = 3
    fail_on_exit_codes: tuple[int, ...] = ()
    rendezvous_seconds: float = 120
    hang_seconds: float = 600
    #: From SIGTERM to SIGKILL, when a job is stopped because one of its ranks has failed.
    grace_seconds: float = 15
    standby: bool = True
    #: In bytes per second. 0 for any.
    min_bus_bandwidth: int = 0
    links: tuple[DesiredLink, ...] = ()
    #: Stop, and report `idle`, after so long without a call. 0 for never.
    idle_seconds: float = 0
    #: A job fails after so long with no step and no collective. 0 for never.
    stall_seconds: float = 0
    #: How long an elastic role waits for a missing pod.
    shrink_after: float = 30
    replace_stragglers: bool = False
    #: After how many failures a node is avoided. 0 for never.
    avoid_node_after: int = 0
    avoided_nodes: tuple[str, ...] = ()
    #: The spec's requirements, and the lock that the status holds.
    packages: tuple[str, ...] = ()
    package_lock: PackageLock = _NO_LOCK
    #: Tear the group down. The other fields then change nothing.
    stop: bool = False
    #: A hash of all the other fields, so that the operator sends a change only once.
    digest: str = ""

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Desired:
        roles = [
            _known(DesiredRole, {**role, "pods": [_known(DesiredPod, pod) for pod in role["pods"]]})
            for role in data["roles"]
        ]
        links = [
            _known(
                DesiredLink,
                {**link, "members": [_known(DesiredMember, m) for m in link["members"]]},
            )
            for link in data.get("links", ())
        ]
        if lock := data.get("package_lock"):
            pins = [_known(RolePins, role) for role in lock["roles"]]
            data = {**data, "package_lock": _known(PackageLock, {**lock, "roles": pins})}
        return _known(cls, {**data, "roles": roles, "links": links})


class Step(str, Enum):
    """What a role is doing. A formation goes from WAITING to READY, in this order."""

    WAITING = "Waiting"
    PREPARING = "Preparing"
    RENDEZVOUS = "Rendezvous"
    VERIFYING = "Verifying"
    #: Starting the job, or building the user's actors.
    LAUNCHING = "Launching"
    READY = "Ready"
    #: Something broke, and the evidence is being gathered.
    DIAGNOSING = "Inquest"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"
    STOPPING = "Stopping"
    STOPPED = "Stopped"
    #: Never sent. It is how a step that a later release has added is read.
    UNKNOWN = "Unknown"

    @classmethod
    def _missing_(cls, value: object) -> Step:
        return cls.UNKNOWN


@dataclass(frozen=True)
class FailureReport:
    """The root cause of a failed epoch."""

    reason: str
    message: str
    role: str = ""
    rank: int | None = None
    pod: str = ""
    node: str = ""
    log_tail: str = ""
    exit_code: int | None = None
    #: Seconds since 1970.
    time: float = 0.0


@dataclass(frozen=True)
class RecoveryReport:
    """Why a role formed again, or why one of its processes was replaced."""

    #: Counts from 1, in each coordinator.
    number: int
    #: Empty for a link.
    role: str
    reason: str
    message: str
    #: Seconds since 1970. For a failure, the same as in its `FailureReport`.
    time: float = 0.0


@dataclass(frozen=True)
class VerificationReport:
    """What a role's verification measured."""

    first_collective_seconds: float
    latency_seconds: float
    #: Bytes per second, as nccl-tests defines it.
    bus_bandwidth: int
    #: Whether every rank's collectives were seen to be counted. None from an older runtime.
    hang_detection: bool | None = None
    #: What carries tensors between hosts: NCCL's networks, or the `ray` backend's choice.
    transports: tuple[str, ...] = ()


@dataclass(frozen=True)
class AttemptReport:
    """One epoch of a role. Times are seconds since 1970, and 0 for what has not happened."""

    epoch: int
    began: float
    ready: float = 0.0
    ended: float = 0.0
    #: The reason of its failure, or "Succeeded" or "Stopped".
    outcome: str = ""
    #: The rest is only for a job. The steps that were done before it, and with it.
    from_step: int = 0
    to_step: int = 0
    first_step_began: float = 0.0
    last_step_ended: float = 0.0
    training_seconds: float = 0.0
    saved_step: int = 0
    saved_step_ended: float = 0.0
    #: Whether the coordinator has the end of its log.
    has_log: bool = False


@dataclass(frozen=True)
class StragglerReport:
    """A rank that the others wait for."""

    rank: int
    pod: str
    node: str
    #: How much longer it makes a step: 0.2 for a fifth.
    slowdown: float
    since: float
    #: The line in which it spends the extra time, if one stands out.
    at: str = ""


@dataclass(frozen=True)
class StallReport:
    since: float
    message: str
    stacks: str = ""


@dataclass(frozen=True)
class ProgressReport:
    """A role's training. Unless a straggler or a stall comes or goes, it is up to a minute old."""

    time: float
    #: None before the first step of this epoch.
    step: int | None = None
    step_seconds: float = 0.0
    #: The share of a step in which the usual rank waits for others, if that is measured.
    waiting: float | None = None
    #: In bytes, of the rank that has the most.
    memory: int = 0
    gpu_memory: int = 0
    straggler: StragglerReport | None = None
    stall: StallReport | None = None
    #: The step of the latest snapshot that is known to be whole.
    snapshot_step: int | None = None


@dataclass(frozen=True)
class SpareReport:
    """A pod of a role that holds no rank."""

    uid: str
    answers: bool = False
    #: It has passed its check.
    ready: bool = False
    #: Why it has not.
    trouble: str = ""
    #: It was too slow, and its ranks have stopped, so it should be replaced.
    retired: bool = False


@dataclass(frozen=True)
class RoleReport:
    name: str
    step: Step
    epoch: int = 0
    #: Whether the agents of all the role's members answer, and none is told to stop.
    joined: bool = False
    #: The `placement_digest` of the pods that the report is about.
    placement: str = ""
    master_address: str = ""
    verification: VerificationReport | None = None
    #: Why the role is not ready, until it is ready again.
    trouble: FailureReport | None = None
    #: The uids of pods that have been silent for so long that they should be replaced.
    abandoned: tuple[str, ...] = ()
    #: For each pod, in the order of the ranks, "1" if its agent answers and "0" if not. One that is
    #: told to stop answers while its job saves. Empty from an older runtime.
    answering: str = ""
    #: How the world that its job has made differs from the role's, if it does.
    wrong_world: str = ""
    #: The latest `MAX_ATTEMPTS`, oldest first.
    attempts: tuple[AttemptReport, ...] = ()
    progress: ProgressReport | None = None
    #: Where the coordinator chooses them: the members' uids, in the order of the ranks, with ""
    #: for one that is gone. And all other pods.
    members: tuple[str, ...] = ()
    spares: tuple[SpareReport, ...] = ()


@dataclass(frozen=True)
class LinkReport:
    name: str
    #: WAITING, RENDEZVOUS or READY.
    step: Step
    epoch: int = 0
    master_address: str = ""
    #: Why its last formation failed.
    trouble: str = ""
    #: Between pods, on the `ray` backend.
    transport: str = ""


@dataclass(frozen=True)
class Report:
    """A coordinator's present state, from which the operator writes the status."""

    instance: str
    #: Grows with each change. `GET /v1/report?after=N` waits until it is no longer N.
    serial: int = 0
    #: The `digest` that came with the `Desired` in force.
    applied: str = ""
    epoch: int = 0
    #: The restarts that count toward `maxRestarts`, since this coordinator started.
    charged: int = 0
    last_failure: FailureReport | None = None
    roles: tuple[RoleReport, ...] = ()
    links: tuple[LinkReport, ...] = ()
    idle: bool = False
    #: The latest `MAX_RECOVERIES`, oldest first. They include the failures.
    recoveries: tuple[RecoveryReport, ...] = ()
    #: The latest `MAX_FAILURES`, oldest first, without their logs.
    failures: tuple[FailureReport, ...] = ()
    #: The nodes that this coordinator has found at fault.
    avoided_nodes: tuple[str, ...] = ()
    #: None before the first `Desired`, and from an older runtime.
    packages: PackagesReport | None = None
    #: Each role's latest detached run.
    runs: tuple[RunReport, ...] = ()


def _known(message: Callable[..., T], data: Mapping[str, Any]) -> T:
    """Build a message from the fields that this version has."""
    fields = inspect.signature(message).parameters
    return message(
        **{k: tuple(v) if isinstance(v, list) else v for k, v in data.items() if k in fields}
    )


def placement_digest(pods: Iterable[DesiredPod]) -> str:
    """A hash of which pod holds which ranks, so that a report does not grow with the pods."""
    text = ",".join(sorted(f"{pod.first_rank}={pod.uid}" for pod in pods))
    return hashlib.sha256(text.encode()).hexdigest()[:16]
