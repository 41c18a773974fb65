"""One role of the spec, and its GPUs. `spec.py` says how to add a field."""

from typing import Any

from pydantic import Field

from kubecollective.api.fields import (
    MAX_LABELS,
    MAX_RANKS,
    MAX_SPARES,
    Count,
    EnvSource,
    EnvVar,
    LabelKey,
    LabelValue,
    PodTemplate,
    Resources,
    Toleration,
)
from kubecollective.api.model import Model

#: The extended resources that count as a role's GPUs even when it has no `gpu`.
_GPU_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu")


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


class RoleWithGpuFieldOnly(Role):
    @property
    def requested_gpu(self) -> Gpu | None:
        return self.gpu
