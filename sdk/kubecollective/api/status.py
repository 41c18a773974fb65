"""The status of a CollectiveGroup. New fields need a default, so that stored ones can be read.

Phases, reasons and backends are free strings for the same reason: a newer operator may add one.
"""

from pydantic import Field

from kubecollective.api.cpu_pods import CpuPodsStatus
from kubecollective.api.model import Model
from kubecollective.api.packages import Packages
from kubecollective.api.runs import DetachedRun
from kubecollective.api.times import Time
from kubecollective.api.training import History, Progress


class Condition(Model):
    type: str = ""
    """`Provisioned`, `RanksAssigned`, `RendezvousComplete`, `Initialized`, `Ready`,
    `Succeeded`, `PackagesInstalled`, `Admitted`, `Suspended`, `TornDown`, `Reconciling` or
    `Stalled`."""

    status: str = "Unknown"
    """`True`, `False` or `Unknown`."""

    reason: str = ""
    """The reason for the condition's status, as one CamelCase word."""

    message: str = ""
    """The reason for the condition's status, as a sentence."""

    last_transition_time: Time | None = None
    """When `status` last changed."""

    observed_generation: int | None = None
    """The generation of the spec that this condition describes."""


class PodStatus(Model):
    name: str = ""
    """The pod's name."""

    node: str = ""
    """The node that runs it."""

    first_rank: int = 0
    """The pod's lowest rank. Its other ranks follow consecutively."""


class SpareStatus(Model):
    name: str = ""
    """The pod's name."""

    node: str = ""
    """The node that runs it."""

    ready: bool = False
    """Whether it has passed its check, and waits."""

    message: str | None = None
    """Why its check has failed."""


class RoleStatus(Model):
    role: str = ""
    """The role's name."""

    backend: str = ""
    """The backend that it uses."""

    job: bool | None = None
    """True if its pods run a `command`. It still holds while a changed spec replaces them."""

    world_size: int = 0
    """Its number of ranks. For an elastic role, as it is now."""

    epoch: int = 0
    """The epoch in which the role's current communicator was formed."""

    master_address: str | None = None
    """The rendezvous address, on rank 0, as `ip:port`."""

    pods: list[PodStatus] = Field(default_factory=list)
    """The role's pods, and the ranks that each one runs."""

    spares: list[SpareStatus] | None = None
    """Its pods that have a node and hold no rank: spares, and those that it may grow with."""

    min_replicas: int | None = None
    """With spares or `minReplicas`, the fewest pods on which it can run. It still applies while a
    changed spec replaces these pods."""

    hang_detection: bool | None = None
    """Whether hangs are detected, which needs torch's flight recorder to count this role's
    collectives. If false, a hang lasts until torch's own timeout, and no rank is named. Absent
    until the role is verified."""

    stop_seconds: int | None = None
    """The time from SIGTERM to SIGKILL that its running job gets, if the spec gives one. It still
    applies while a changed spec replaces these pods."""

    stopped: bool | None = None
    """True once the coordinator has confirmed that the role's ranks have ended for good."""

    @property
    def pod_names(self) -> list[str]:
        """Its pods and its spares: all that may hold ranks by now."""
        return [pod.name for pod in self.pods] + [spare.name for spare in self.spares or ()]


class LinkStatus(Model):
    name: str = ""
    """The link's name."""

    backend: str = ""
    """The backend that it uses."""

    world_size: int = 0
    """Its number of ranks."""

    ready: bool = False
    """Whether it is formed and verified."""

    epoch: int = 0
    """The epoch in which the link's current communicator was formed."""

    master_address: str | None = None
    """The rendezvous address, on the link's rank 0, as `ip:port`."""

    transport: str | None = None
    """On the `ray` backend, what carries its tensors between pods: `Gloo` or `Ray`."""


class Verification(Model):
    first_collective_seconds: float | None = None
    """How long the first collective took."""

    latency_seconds: float | None = None
    """How long a small all-reduce takes, after the first collective."""

    bus_bandwidth: int | None = None
    """The bus bandwidth of a large all-reduce, in bytes per second."""

    transport: str | None = None
    """The transport between hosts. NCCL has `IB` for InfiniBand and RoCE, `Socket` for TCP,
    `MNNVL`, or a plugin's name. The `ray` backend has `Gloo` or `Ray` between pods. Several are
    joined by commas. Absent on one host, and on the `gloo` backend."""


class Failure(Model):
    role: str | None = None
    """The role of the rank that failed first."""

    rank: int | None = None
    """The rank that failed first. Absent when no single rank caused the failure."""

    pod: str | None = None
    """The pod in which it happened."""

    node: str | None = None
    """That pod's node."""

    reason: str = ""
    """What happened, in one CamelCase word."""

    message: str = ""
    """What happened, in a sentence."""

    log_tail: str = ""
    """The end of the rank's output, kept here because the pod may be gone."""

    exit_code: int | None = None
    """The exit code of the process, if it ended."""

    time: Time | None = None
    """When it happened."""

    lost_seconds: float | None = None
    """In `failures`: the time from the last step that was kept to the start of the next, or without
    steps until the role was ready again. Absent until that is known."""


class CoordinatorStatus(Model):
    pod: str = ""
    """The head pod."""

    address: str = ""
    """Where the coordinator listens, as `ip:port`."""

    secret: str = ""
    """The name of the Secret that holds the group's access token, under the key `token`."""

    instance: str = ""
    """Identifies the coordinator process. It changes when the process restarts."""

    first_epoch: int = 0
    """The first epoch that this instance may use."""

    epoch_limit: int = 0
    """The last epoch that this instance may use. The next instance starts after it, so no epoch
    repeats."""

    charged: int = 0
    """How many of the failures that this instance has reported are already counted in
    `status.restarts`."""

    recoveries: int = 0
    """How many of the recoveries that this instance has reported already have their Event."""


class GroupStatus(Model):
    observed_generation: int = -1
    """The generation of the spec that the operator last acted on, or -1 before it has."""

    phase: str | None = None
    """`Pending`, `Provisioning`, `Initializing`, `Ready`, `Recovering`, `Suspended`, `Succeeded`,
    `Failed` or `Terminating`."""

    conditions: list[Condition] = Field(default_factory=list)
    """The steps of initialization and teardown. `Ready` is true when a test collective returned the
    right values on every rank and all ranks are alive, or when the job has succeeded."""

    ray_cluster: str | None = None
    """The name of the group's RayCluster."""

    backend: str | None = None
    """The backend in use."""

    world_size: int = 0
    """The number of ranks in all roles together, as it is now."""

    ready_ranks: int = 0
    """The number of ranks that are verified and alive."""

    epoch: int = 0
    """A number that rises each time a communicator is formed: at the start, after a failure and
    after a reset. It never repeats, and may skip numbers."""

    restarts: int = 0
    """The number of failures that count toward `spec.recovery.maxRestarts`."""

    workers: list[RoleStatus] = Field(default_factory=list)
    """The state of each role, with its pods and their ranks."""

    cpu_pods: CpuPodsStatus | None = None
    """The state of the CPU pods, if the spec has any."""

    links: list[LinkStatus] = Field(default_factory=list)
    """The state of each link."""

    verification: Verification | None = None
    """What the test collectives measured when the group was formed."""

    last_failure: Failure | None = None
    """The root cause of the latest failure: the rank that failed first, and not the ranks that
    failed because of it."""

    failures: list[Failure] = Field(default_factory=list)
    """The last ten failures, newest first, without their logs."""

    avoided_nodes: list[str] | None = None
    """The nodes that the group stays off, after `spec.recovery.avoidNodeAfterFailures`."""

    packages: Packages | None = None
    """The exact versions of the installed packages, which every later pod gets too."""

    progress: Progress | None = None
    """The training's step, speed and goodput, at most a minute old. Absent before the first step
    or stall."""

    history: History | None = None
    """When each attempt ran. `kubectl collective history` shows it."""

    runs: list[DetachedRun] | None = None
    """Each role's latest `kubectl collective run --detach`, and how it ended."""

    spec_hash: str | None = None
    """A hash of the spec fields that cannot change without replacing the pods."""

    start_time: Time | None = None
    """When a job's first attempt started. It is cleared while the job is suspended or queued."""

    lease_expiry_time: Time | None = None
    """Until when a job's ranks may have been running in a pod that is gone from the API server. A
    new coordinator starts no attempt before then."""

    completion_time: Time | None = None
    """When the group reached the phase `Succeeded` or `Failed`."""

    coordinator: CoordinatorStatus | None = None
    """How to reach the coordinator, and which epochs it may use."""

    secret_uid: str | None = None
    """The uid of the token's Secret, by which the operator notices that it was deleted."""

    def condition(self, type: str) -> Condition | None:
        """Return the condition of that type, if it is present."""
        return next((c for c in self.conditions if c.type == type), None)
