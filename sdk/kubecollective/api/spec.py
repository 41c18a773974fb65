"""What a user asks for. The CRD and the API reference are generated from these models.

Bounds on one value stand here. Everything that needs a sentence to explain is in `rules`.
"""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import Field

from kubecollective.api.model import Model

MAX_RANKS = 4096
MAX_ROLES = 16
MAX_LABELS = 64
MAX_LINKS = 16
MAX_LINK_MEMBERS = 8
MAX_LISTED_RANKS = 64
QUANTITY = "([0-9]+([.][0-9]+)?)([kMGT]|[KMGT]i)?"
_INT32 = 2**31 - 1


def _shaped_like(kind: str) -> Any:
    """Mark a plain dict that the CRD checks against Kubernetes' own schema of that name."""
    return Field(json_schema_extra={"x-shaped-like": kind})


Backend = Literal["nccl", "gloo", "ray"]
Count = Annotated[int, Field(ge=1, le=MAX_RANKS)]
Seconds = Annotated[int, Field(ge=1, le=_INT32)]
LabelKey = Annotated[str, Field(max_length=317)]
LabelValue = Annotated[str, Field(max_length=63)]
EnvVar = Annotated[dict[str, Any], _shaped_like("EnvVar")]
PodTemplate = Annotated[dict[str, Any], _shaped_like("PodTemplateSpec")]
Resources = Annotated[dict[str, Any], _shaped_like("ResourceRequirements")]
Toleration = Annotated[dict[str, Any], _shaped_like("Toleration")]


class Gpu(Model):
    count: Count = 1
    """GPUs in each pod."""

    product: LabelValue | None = None
    """Run only on nodes whose `nvidia.com/gpu.product` label has this value, such as
    `NVIDIA-H100-80GB-HBM3`."""

    resource_name: LabelKey = "nvidia.com/gpu"
    """The extended resource under which the nodes offer these GPUs."""


class Role(Model):
    role: str = Field(default="worker", max_length=63)
    """The role's name, unique in the group. Its pods carry it in the label
    `kubecollective.io/role`."""

    replicas: Count = 1
    """The number of pods. In a group of several warm roles, changing it leaves the other roles
    running."""

    ranks_per_pod: Count | None = None
    """Ranks in each pod. Defaults to `gpu.count`, or to 1 without GPUs."""

    gpu: Gpu | None = None
    """The GPUs of each pod. Leave it out to run on CPUs."""

    node_selector: dict[str, LabelValue] = Field(default_factory=dict, max_length=MAX_LABELS)
    """Labels that a node must have to run this role's pods."""

    tolerations: list[Toleration] = Field(default_factory=list)
    """Tolerations, as in a pod. The one for the GPU taint is added for you."""

    resources: Resources = Field(default_factory=dict)
    """Requests and limits of the container that all of a pod's ranks share. Ask for GPUs with
    `gpu`. Write a fraction as a string: `500m` or `"0.5"`."""

    command: list[str] | None = None
    """Makes the role a job: this program runs once for each rank, with the environment that
    torchrun would give it. No shell sees the arguments."""

    actor: str | None = Field(default=None, max_length=512)
    """A class, as `package.module:Class`, of which each rank keeps one warm instance."""

    env: list[EnvVar] = Field(default_factory=list)
    """Environment variables for this role's ranks, on top of the group's."""

    default_process_group: bool = True
    """Whether the role's ranks form torch's default process group. Turn it off for code that
    makes its own, as vLLM does. The role's communicator is then only `ctx.group`."""

    template: PodTemplate = Field(default_factory=dict)
    """A partial pod template, merged over the operator's. The ranks run in the container named
    `worker`."""

    @property
    def gpu_count(self) -> int:
        """GPUs in each pod."""
        return self.gpu.count if self.gpu else 0

    @property
    def ranks(self) -> int:
        """Ranks in each pod, with the default resolved."""
        return self.ranks_per_pod or self.gpu_count or 1

    @property
    def world_size(self) -> int:
        return self.replicas * self.ranks


class LinkMember(Model):
    role: str = Field(max_length=63)
    """The name of a role that has no `command`."""

    ranks: list[Annotated[int, Field(ge=0, le=MAX_RANKS - 1)]] | None = Field(
        default=None, min_length=1, max_length=MAX_LISTED_RANKS
    )
    """Which of its ranks take part, in this order. Defaults to all."""


class Link(Model):
    name: str = Field(max_length=63)
    """The name by which a rank asks for it: `ctx.link(name)`."""

    members: list[LinkMember] = Field(min_length=2, max_length=MAX_LINK_MEMBERS)
    """The link's ranks are numbered from 0 in the order of its members."""

    backend: Backend | None = None
    """Defaults to `nccl` if every member's role uses it, and to `gloo` otherwise."""


class Requirements(Model):
    min_bus_bandwidth: int | Annotated[str, Field(max_length=32)] | None = None
    """The least bus bandwidth of a large all-reduce, in bytes per second, such as `100G`. A role
    that is slower does not become Ready, and the status names the slow node."""

    @property
    def min_bytes_per_second(self) -> int:
        """`minBusBandwidth` as a number, or 0 without it."""
        found = re.fullmatch(QUANTITY, str(self.min_bus_bandwidth))
        if found is None:
            return 0
        number, _, prefix = found.groups(default="")
        base = 1024 if prefix.endswith("i") else 1000
        power = "KMGT".index(prefix[0].upper()) + 1 if prefix else 0
        return round(float(number) * math.pow(base, power))


class Head(Model):
    resources: Resources = Field(default_factory=dict)
    """Requests and limits of the Ray head's container."""

    node_selector: dict[str, LabelValue] = Field(default_factory=dict, max_length=MAX_LABELS)
    """Labels that a node must have to run the head pod."""

    template: PodTemplate = Field(default_factory=dict)
    """A partial pod template, merged over the operator's. Its containers are named `ray-head`
    and `coordinator`."""

    dashboard: bool = False
    """Start Ray's dashboard and job API."""


class Recovery(Model):
    max_restarts: int = Field(default=3, ge=0, le=_INT32)
    """How many failures the group recovers from. The next one makes it Failed."""

    fail_on_exit_codes: list[Annotated[int, Field(ge=1, le=255)]] = Field(
        default_factory=list, max_length=255
    )
    """Exit codes of `command` that fail the group at once, without a restart."""

    hang_timeout_seconds: Seconds = 600
    """How long a collective may make no progress before that counts as a failure."""

    standby: bool = True
    """Keep spare processes ready, with torch imported: one in each pod of a warm role, or on
    NCCL one for each rank. They cost memory, but none on a GPU, and make recovery faster. Jobs
    have none."""

    healthy_after_seconds: Seconds = 600
    """A warm group that stays Ready this long gets its whole restart budget back."""


class Timeouts(Model):
    provisioning_seconds: Seconds = 900
    """How long the pods may take to run and join Ray. After that the group is Stalled, and
    goes on when the cause is mended."""

    rendezvous_seconds: Seconds = 120
    """How long the ranks may take to find each other and pass verification."""

    teardown_seconds: Seconds = 30
    """How long an orderly teardown may take before the pods are removed without it."""


class GroupSpec(Model):
    backend: Backend | None = None
    """The library that carries the collectives. Defaults to `nccl` for a role with GPUs, and
    to `gloo` for one without."""

    image: str | None = Field(default=None, max_length=1024)
    """The image of every pod: any that has `ray[default]` and `torch`. Defaults to the worker
    image that the operator was installed with."""

    env: list[EnvVar] = Field(default_factory=list)
    """Environment variables for every rank, as in a container."""

    workers: list[Role] = Field(min_length=1, max_length=MAX_ROLES)
    """The group's roles. Each is one `torch.distributed` world with its own ranks."""

    head: Head = Head()
    """The pod that runs the Ray head and the coordinator. It holds no rank."""

    links: list[Link] = Field(default_factory=list, max_length=MAX_LINKS)
    """Communicators over ranks of several roles. Each is formed and verified before Ready."""

    topology_keys: list[LabelKey] = Field(default_factory=list, max_length=16)
    """Node labels, widest first, such as a zone and then a rack. Pods that are near each other
    get adjacent ranks."""

    verification: Requirements = Requirements()
    """What the group must show, beyond right values, before it is Ready."""

    recovery: Recovery = Recovery()
    """What happens when a rank, a pod or a node fails."""

    timeouts: Timeouts = Timeouts()
    """Deadlines for starting and stopping."""

    suspend: bool = False
    """Free the pods until this is false again. The ranks lose their state, and a job starts
    over."""

    idle_suspend_seconds: Seconds | None = None
    """Free the pods of a warm group that has had no call for this long. It comes back when a
    client connects or calls."""

    release_after_finished_seconds: int = Field(default=0, ge=0, le=_INT32)
    """How long the pods stay after the group has succeeded or failed. This object stays until
    it is deleted."""

    def backend_of(self, role: Role) -> Backend:
        """Return the role's backend, with the default resolved."""
        return self.backend or ("nccl" if role.gpu else "gloo")

    def role(self, name: str) -> Role:
        return next(role for role in self.workers if role.role == name)

    def backend_of_link(self, link: Link) -> Backend:
        """Return the link's backend, with the default resolved."""
        backends = {self.backend_of(self.role(member.role)) for member in link.members}
        return link.backend or ("nccl" if backends == {"nccl"} else "gloo")

    @property
    def is_job(self) -> bool:
        """Whether any role runs a command."""
        return any(role.command for role in self.workers)

    @property
    def world_size(self) -> int:
        """Ranks over all roles."""
        return sum(role.world_size for role in self.workers)
