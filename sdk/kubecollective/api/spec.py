"""The spec of a CollectiveGroup. The CRD and docs/api.md are generated from these models.

To add a field, declare it here with a default and a docstring, and run `make generate`. Then:

- Validation beyond a minimum or maximum goes in `api/rules.py`, with cases in
  `tests/spec_cases.py`.
- If it changes the pods, use it in the operator's `manifests/pods.py`.
- If the coordinator or the ranks need it, add it to `Desired` or `DesiredRole` in the runtime's
  `contracts/protocol.py`, and fill it in the operator's `plan/desired_state.py`.
- Editing it replaces a running group's pods, unless it or its parent is in `_IN_PLACE_FIELDS` in
  the operator's `model/names.py`. `docs/concepts.md` lists those.
- If it means nothing to `kc.local`, list it in `_IGNORED_FIELDS` in `local_group/host.py`, and
  in `docs/local.md`.
"""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import Field

from kubecollective.api.model import Model

MAX_RANKS = 4096
MAX_ROLES = 16
MAX_SPARES = 64
MAX_LABELS = 64
MAX_LINKS = 16
MAX_LINK_MEMBERS = 8
MAX_LISTED_RANKS = 64
QUANTITY = "([0-9]+([.][0-9]+)?)([kMGT]|[KMGT]i)?"
_INT32 = 2**31 - 1
#: The extended resources that count as a role's GPUs even when it has no `gpu`.
_GPU_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu")


def _shaped_like(kind: str) -> Any:
    """Mark a plain dict that the CRD checks against Kubernetes' own schema of that name."""
    return Field(json_schema_extra={"x-shaped-like": kind})


def _amount(quantity: object) -> int:
    """A quantity such as `64Gi` as a number, or 0 if it is none."""
    found = re.fullmatch(QUANTITY, str(quantity))
    if found is None:
        return 0
    number, _, prefix = found.groups(default="")
    base = 1024 if prefix.endswith("i") else 1000
    power = "KMGT".index(prefix[0].upper()) + 1 if prefix else 0
    return round(float(number) * math.pow(base, power))


Backend = Literal["nccl", "gloo", "ray"]
Count = Annotated[int, Field(ge=1, le=MAX_RANKS)]
Seconds = Annotated[int, Field(ge=1, le=_INT32)]
LabelKey = Annotated[str, Field(max_length=317)]
LabelValue = Annotated[str, Field(max_length=63)]
EnvVar = Annotated[dict[str, Any], _shaped_like("EnvVar")]
EnvSource = Annotated[dict[str, Any], _shaped_like("EnvFromSource")]
SecretName = Annotated[dict[str, Any], _shaped_like("LocalObjectReference")]
PodTemplate = Annotated[dict[str, Any], _shaped_like("PodTemplateSpec")]
Resources = Annotated[dict[str, Any], _shaped_like("ResourceRequirements")]
Toleration = Annotated[dict[str, Any], _shaped_like("Toleration")]


class Gpu(Model):
    count: Count = 1
    """GPUs in each pod."""

    product: LabelValue | None = None
    """Run only on nodes whose `nvidia.com/gpu.product` label has this value, such as
    `NVIDIA-H100-80GB-HBM3`. With a `resourceName` of AMD's, the label is
    `amd.com/gpu.product-name`."""

    resource_name: LabelKey = "nvidia.com/gpu"
    """The name of the extended resource that the nodes advertise for these GPUs, such as
    `amd.com/gpu`. The pods tolerate the taint of this name."""

    claim_template: str | None = Field(default=None, max_length=253)
    """A ResourceClaimTemplate in the group's namespace that asks for `count` GPUs. Each pod gets a
    claim from it, in place of the extended resource."""


class Role(Model):
    role: str = Field(default="worker", max_length=63)
    """The role's name, unique in the group. Its pods carry it in the label
    `kubecollective.io/role`."""

    replicas: Count = 1
    """The number of pods that hold ranks. Changing it resizes the role in place if the role is
    elastic, or if the group has several roles and none with a `command`. Otherwise, and always in a
    Kueue queue, it replaces all of the group's pods."""

    min_replicas: Count | None = None
    """Makes the role elastic: it starts and goes on with as few pods as this, and grows back to
    `replicas` when there are more. Each change of size restarts its ranks."""

    replica_step: Count = 1
    """An elastic role's sizes are `minReplicas` plus a multiple of this. `replicas` must be one of
    them."""

    spares: int = Field(default=0, ge=0, le=MAX_SPARES)
    """Further pods that wait outside the world, each checked and with its GPUs. One takes over the
    ranks of a pod that is lost, and is then itself replaced. The group is Ready without them."""

    ranks_per_pod: Count | None = None
    """Ranks in each pod. Defaults to `gpu.count`, or to 1 without GPUs."""

    gpu: Gpu | None = None
    """The GPUs of each pod. Without it, a limit on `nvidia.com/gpu` or `amd.com/gpu` in the
    template's `worker` container counts as `gpu.count`. With neither, the role runs on CPUs."""

    node_selector: dict[str, LabelValue] = Field(default_factory=dict, max_length=MAX_LABELS)
    """Labels that a node must have to run this role's pods."""

    tolerations: list[Toleration] = Field(default_factory=list)
    """Tolerations, as in a pod. The one for the GPU taint is added for you."""

    resources: Resources = Field(default_factory=dict)
    """Requests and limits of the container that all of a pod's ranks share. Ask for GPUs with
    `gpu`. Write a fraction as a string: `500m` or `"0.5"`."""

    command: list[str] | None = None
    """Makes the role a job: this program runs once for each rank, with the environment that
    torchrun would give it, so it needs no launcher. It is not run through a shell. Without it, the
    role is warm: its ranks stay up and wait for calls."""

    preload: bool = False
    """Keeps a second process waiting for each rank, with the script's libraries imported, so that
    a restart need not import them. On a warm role it does so for the next `kubectl collective
    run`. Each takes the memory of those imports, and none of the GPU's."""

    actor: str | None = Field(default=None, max_length=512)
    """A class, as `package.module:Class`. Each rank keeps one instance of it between calls, and
    clients call its methods."""

    env: list[EnvVar] = Field(default_factory=list)
    """Environment variables for this role's ranks. They override those in `spec.env`."""

    env_from: list[EnvSource] = Field(default_factory=list)
    """Secrets and ConfigMaps whose keys become variables of this role's ranks. They override those
    from `spec.envFrom`, and any `env` overrides them."""

    default_process_group: bool = True
    """Whether the role's ranks initialize torch's default process group. Turn it off for code that
    initializes its own, as vLLM does. The role's communicator is then available only as
    `ctx.group`. For a job, it says that the command means to make a world of its own."""

    template: PodTemplate = Field(default_factory=dict)
    """A partial pod template, merged over the operator's. The ranks run in the container named
    `worker`."""

    @property
    def requested_gpu(self) -> Gpu | None:
        """`gpu`, or what the `worker` container's limits amount to."""
        if self.gpu:
            return self.gpu
        limits = self.limits
        for name in _GPU_RESOURCES:
            count = str(limits.get(name, ""))
            if count.isdecimal() and 0 < int(count) <= MAX_RANKS:
                return Gpu(count=int(count), resource_name=name)
        return None

    @property
    def limits(self) -> dict[str, Any]:
        """The limits that `resources` and the template set on the `worker` container."""
        containers = self.template.get("spec", {}).get("containers", [])
        given = [c.get("resources", {}) for c in containers if c.get("name") == "worker"]
        return {
            k: v for each in (self.resources, *given) for k, v in each.get("limits", {}).items()
        }

    @property
    def gpu_count(self) -> int:
        """GPUs in each pod."""
        return gpu.count if (gpu := self.requested_gpu) else 0

    @property
    def ranks(self) -> int:
        """Ranks in each pod, with the default resolved."""
        return self.ranks_per_pod or self.gpu_count or 1

    @property
    def world_size(self) -> int:
        """Its ranks at its full size."""
        return self.replicas * self.ranks

    @property
    def least_replicas(self) -> int:
        """The fewest pods that it runs on."""
        return self.min_replicas or self.replicas

    @property
    def pod_count(self) -> int:
        """Its pods at its full size, with the spares."""
        return self.replicas + self.spares

    def runs_on(self, pods: int) -> bool:
        """Whether this is one of the role's sizes."""
        return self.least_replicas <= pods <= self.replicas and self.allows(pods)

    def allows(self, replicas: int) -> bool:
        """Whether `minReplicas` and `replicaStep` allow this value of `replicas`."""
        extra = replicas - (self.min_replicas or replicas)
        return extra >= 0 and extra % self.replica_step == 0


class _RoleWithGpuFieldOnly(Role):
    @property
    def requested_gpu(self) -> Gpu | None:
        return self.gpu


class LinkMember(Model):
    role: str = Field(max_length=63)
    """The name of a role that has no `command`."""

    ranks: list[Annotated[int, Field(ge=0, le=MAX_RANKS - 1)]] | None = Field(
        default=None, min_length=1, max_length=MAX_LISTED_RANKS
    )
    """The ranks of that role that join the link, in this order. Defaults to all."""


class Link(Model):
    name: str = Field(max_length=63)
    """The link's name. A rank gets the link with `ctx.link(name)`."""

    members: list[LinkMember] = Field(min_length=2, max_length=MAX_LINK_MEMBERS)
    """The roles that the link joins. The link's ranks are numbered from 0, in the order of this
    list."""

    backend: Backend | None = None
    """Defaults to `nccl` if every member's role uses it, and to `gloo` otherwise."""


class Requirements(Model):
    min_bus_bandwidth: int | Annotated[str, Field(max_length=32)] | None = None
    """The minimum bus bandwidth of a large all-reduce, in bytes per second, such as `100G`. A role
    that is slower does not become Ready, and the status names the slow node."""

    @property
    def min_bytes_per_second(self) -> int:
        """`minBusBandwidth` as a number, or 0 without it."""
        return _amount(self.min_bus_bandwidth)


class Head(Model):
    resources: Resources = Field(default_factory=dict)
    """Requests and limits of the Ray head's container. It has small requests by default. With a
    limit here, the coordinator's container gets one too."""

    node_selector: dict[str, LabelValue] = Field(default_factory=dict, max_length=MAX_LABELS)
    """Labels that a node must have to run the head pod."""

    template: PodTemplate = Field(default_factory=dict)
    """A partial pod template, merged over the operator's. Its containers are named `ray-head`
    and `coordinator`."""

    dashboard: bool = False
    """Start Ray's dashboard and job API."""


class Snapshots(Model):
    memory: int | Annotated[str, Field(max_length=32)]
    """The most that each worker pod holds, such as `64Gi`. It is added to the pod's memory request
    and limit, so changing it replaces the pods. A pod needs twice `copies` times its share of the
    state."""

    copies: int = Field(default=2, ge=1, le=8)
    """How many pods hold each part of a snapshot, with the one that made it. They are on different
    nodes if the role has that many."""

    @property
    def memory_bytes(self) -> int:
        return max(_amount(self.memory), 1)


class Recovery(Model):
    max_restarts: int = Field(default=3, ge=0, le=_INT32)
    """How many failures the group recovers from. The next one makes it Failed. `status.restarts`
    holds the count."""

    fail_on_exit_codes: list[Annotated[int, Field(ge=1, le=255)]] = Field(
        default_factory=list, max_length=255
    )
    """Exit codes of `command` that fail the group at once, without a restart."""

    hang_timeout_seconds: Seconds = 600
    """How long ranks may wait for another, as in a collective, before that is a failure."""

    stall_timeout_seconds: Seconds | None = None
    """A job in which no rank ends a step or begins a collective for this long has failed. That
    includes the time before its first step. By default a stall is only reported."""

    standby: bool = True
    """Keep standby processes, with torch already imported, to replace failed ranks faster: one in
    each pod of a warm role, or on NCCL one for each rank. They use host memory, but no GPU memory.
    Jobs have none."""

    healthy_after_seconds: Seconds = 600
    """When a warm group has been Ready for this long, `status.restarts` is reset to 0. For a job,
    see `resetRestartsAfterSeconds`."""

    reset_restarts_after_seconds: Seconds | None = None
    """When a job has run for this long without a failure, `status.restarts` is reset to 0. By
    default it never is. Set it well above `hangTimeoutSeconds`, or a job that always hangs is
    restarted for ever."""

    shrink_after_seconds: int = Field(default=30, ge=0, le=_INT32)
    """How long an elastic role waits for a missing pod before it goes on without it."""

    lease_seconds: int = Field(default=10, ge=5, le=30)
    """In a role with `spares` or `minReplicas`, how long a pod's ranks may run without contact with
    the head. The role goes on without the pod 2 s after that. A shorter time recovers sooner from a
    lost node, and a longer one outlasts longer faults of the network."""

    avoid_node_after_failures: Annotated[int, Field(ge=1, le=100)] | None = None
    """Keep the group off a node that has caused this many failures of one kind, which no other node
    has. By default no node is avoided. Removing this field clears `status.avoidedNodes`."""

    on_straggler: Literal["Report", "Replace"] = "Report"
    """With `Replace`, a spare takes over from a pod whose rank keeps the others waiting."""

    snapshots: Snapshots | None = None
    """Keep recent snapshots of a script's `kc.State` in the pods' memory, so that a failure loses
    seconds of training."""


class Timeouts(Model):
    provisioning_seconds: Seconds = 900
    """How long the pods may take to run and join Ray. After that the group gets the `Stalled`
    condition. It still becomes Ready once the cause is fixed."""

    rendezvous_seconds: Seconds = 120
    """How long the ranks may take to connect to each other and pass verification."""

    teardown_seconds: Seconds = 30
    """How long a graceful shutdown of the ranks and pods may take, on top of a job's stop time.
    After that the pods are deleted by force."""

    stop_seconds: Seconds | None = None
    """A job's stop time: how long its ranks get from SIGTERM to SIGKILL, to save their work, when
    it is preempted, suspended, replaced or deleted. Defaults to `terminationGracePeriodSeconds` in
    the role's template, or without that to half of `teardownSeconds`. A warm role has none. Pods
    keep the grace period that they were created with, so a value raised later does not give more
    time to a pod that Kubernetes stops."""

    run_seconds: Seconds | None = None
    """How long a job may run, from `status.startTime` and through all its restarts. After that it
    is stopped, with its stop time, and is Failed with the reason `DeadlineExceeded`."""


class GroupSpec(Model):
    backend: Backend | None = None
    """The communication backend of the collectives. Defaults to `nccl` for a role with GPUs, and to
    `gloo` for one without."""

    image: str | None = Field(default=None, max_length=1024)
    """The image of every pod: any that has `ray[default]` and `torch`. Defaults to the worker
    image that the operator was installed with."""

    image_pull_secrets: list[SecretName] = Field(default_factory=list)
    """Secrets in the group's namespace with which every pod, the head too, pulls its images."""

    env: list[EnvVar] = Field(default_factory=list)
    """Environment variables for every rank, as in a container."""

    env_from: list[EnvSource] = Field(default_factory=list)
    """Secrets and ConfigMaps whose keys become variables of every rank, as in a container."""

    workers: list[Role] = Field(min_length=1, max_length=MAX_ROLES)
    """The group's roles. Each is one `torch.distributed` world with its own ranks."""

    replicas: Count | None = None
    """What `kubectl scale` writes, since it cannot reach into a list. The operator moves it to the
    `replicas` of the group's only role. Leave it out of a manifest."""

    head: Head = Head()
    """The pod that runs the Ray head and the coordinator. It holds no rank."""

    links: list[Link] = Field(default_factory=list, max_length=MAX_LINKS)
    """Communicators over ranks of several roles. Each is formed and verified before Ready."""

    topology_keys: list[LabelKey] = Field(default_factory=list, max_length=16)
    """Node label keys, from the largest domain to the smallest, such as a zone and then a rack.
    Pods whose nodes share these labels get adjacent ranks."""

    verification: Requirements = Requirements()
    """Performance that the group must reach before it is Ready. The results of the test collectives
    are always checked."""

    recovery: Recovery = Recovery()
    """What happens when a rank, a pod or a node fails."""

    timeouts: Timeouts = Timeouts()
    """Time limits for starting, running and stopping the group."""

    suspend: bool = False
    """Delete the pods until this is false again. The ranks lose their state. On resuming, a job's
    `command` runs again from its beginning, and has to load its own checkpoint."""

    idle_suspend_seconds: Seconds | None = None
    """Delete the pods of a warm group that has had no call for this long. The ranks lose their
    state. The group resumes when a client connects or calls."""

    release_after_finished_seconds: int = Field(default=0, ge=0, le=_INT32)
    """How long the pods are kept after the group has succeeded or failed, for example to read their
    logs. The CollectiveGroup itself stays until you delete it."""

    def backend_of(self, role: Role) -> Backend:
        """Return the role's backend, with the default resolved."""
        # Ranks may share the GPUs that a template asks for, which NCCL does not allow.
        return self.backend or ("nccl" if role.gpu or role.ranks <= role.gpu_count else "gloo")

    def with_gpu_field_only(self) -> "GroupSpec":
        """Return the same spec, read as if a container's limits asked for no GPUs."""
        roles = [_RoleWithGpuFieldOnly.model_construct(**dict(role)) for role in self.workers]
        return self.model_copy(update={"workers": roles})

    def scaled(self) -> "GroupSpec":
        """Return the spec with its own `replicas` moved to its only role."""
        if self.replicas is None:
            return self
        role = self.workers[0].model_copy(update={"replicas": self.replicas})
        return self.model_copy(update={"workers": [role], "replicas": None})

    def chooses_members(self, role: Role) -> bool:
        """Whether the role's ranks may move between pods, so that its coordinator assigns them."""
        return bool(role.spares or role.min_replicas or self.recovery.avoid_node_after_failures)

    def role(self, name: str) -> Role:
        return next(role for role in self.workers if role.role == name)

    def backend_of_link(self, link: Link) -> Backend:
        """Return the link's backend, with the default resolved."""
        backends = {self.backend_of(self.role(member.role)) for member in link.members}
        return link.backend or ("nccl" if backends == {"nccl"} else "gloo")

    def stop_seconds_of(self, role: Role) -> int | None:
        """Return the stop time that the spec gives the role's job, or None if it gives none."""
        if not role.command:
            return None
        grace = role.template.get("spec", {}).get("terminationGracePeriodSeconds")
        return self.timeouts.stop_seconds or (max(grace, 0) if isinstance(grace, int) else None)

    @property
    def longest_stop_seconds(self) -> int:
        """The longest stop time that the spec gives any role, or 0."""
        return max(self.stop_seconds_of(role) or 0 for role in self.workers)

    @property
    def templates(self) -> list[dict[str, Any]]:
        """The head's pod template, and then each role's."""
        return [self.head.template, *(role.template for role in self.workers)]

    @property
    def is_job(self) -> bool:
        """Whether any role runs a command."""
        return any(role.command for role in self.workers)

    @property
    def world_size(self) -> int:
        """The number of ranks in all roles together."""
        return sum(role.world_size for role in self.workers)
