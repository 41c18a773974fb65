"""The spec of a CollectiveGroup. The CRD and docs/api.md are generated from these models.

To add a field, declare it with a default and a docstring: here, in `roles.py` or in `recovery.py`.
Run `make generate`. Then:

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

from typing import Annotated, Any

from pydantic import Field

from kubecollective.api.cpu_pods import CpuPods
from kubecollective.api.fields import (
    MAX_INT32,
    MAX_LABELS,
    MAX_LINK_MEMBERS,
    MAX_LINKS,
    MAX_LISTED_RANKS,
    MAX_RANKS,
    MAX_ROLES,
    Backend,
    Count,
    EnvSource,
    EnvVar,
    LabelKey,
    LabelValue,
    PipRequirement,
    PodTemplate,
    Resources,
    Seconds,
    SecretName,
    amount,
)
from kubecollective.api.model import Model
from kubecollective.api.recovery import Recovery, Timeouts
from kubecollective.api.roles import Role, RoleWithGpuFieldOnly
from kubecollective_worker.contracts.packages import MAX_REQUIREMENTS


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
        return amount(self.min_bus_bandwidth)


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


class Code(Model):
    secrets: list[Annotated[str, Field(max_length=253)]] = Field(min_length=1, max_length=16)
    """Secrets in the group's namespace. Their keys `part`, joined in this order, are a tar.gz
    archive of the folder."""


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

    code: Code | None = None
    """The folder that `kubectl collective submit` has sent. Every pod but the head unpacks it, and
    has it as its working folder. Leave it out of a manifest."""

    packages: list[PipRequirement] = Field(default_factory=list, max_length=MAX_REQUIREMENTS)
    """pip requirements, such as `einops==0.8.1`, that are installed for every rank on top of the
    image. A change needs no new pods. CPU pods do not get them."""

    workers: list[Role] = Field(min_length=1, max_length=MAX_ROLES)
    """The group's roles. Each is one `torch.distributed` world with its own ranks."""

    replicas: Count | None = None
    """What `kubectl scale` writes, since it cannot reach into a list. The operator moves it to the
    `replicas` of the group's only role. Leave it out of a manifest."""

    head: Head = Head()
    """The pod that runs the Ray head and the coordinator. It holds no rank."""

    cpu_pods: CpuPods | None = None
    """Pods that hold no rank, and run Ray tasks, such as those of Ray Data. With them, the roles'
    pods offer Ray no CPU. The group is Ready without them, and losing one restarts no rank."""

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

    release_after_finished_seconds: int = Field(default=0, ge=0, le=MAX_INT32)
    """How long the pods are kept after the group has succeeded or failed, for example to read their
    logs. The CollectiveGroup itself stays until you delete it."""

    def backend_of(self, role: Role) -> Backend:
        """Return the role's backend, with the default resolved."""
        # Ranks may share the GPUs that a template asks for, which NCCL does not allow.
        return self.backend or ("nccl" if role.gpu or role.ranks <= role.gpu_count else "gloo")

    def with_gpu_field_only(self) -> "GroupSpec":
        """Return the same spec, read as if a container's limits asked for no GPUs."""
        roles = [RoleWithGpuFieldOnly.model_construct(**dict(role)) for role in self.workers]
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
        """The head's pod template, then each role's, and then that of any CPU pods."""
        parts = (self.head, *self.workers, self.cpu_pods)
        return [part.template for part in parts if part]

    @property
    def is_job(self) -> bool:
        """Whether any role runs a command."""
        return any(role.command for role in self.workers)

    @property
    def world_size(self) -> int:
        """The number of ranks in all roles together."""
        return sum(role.world_size for role in self.workers)
