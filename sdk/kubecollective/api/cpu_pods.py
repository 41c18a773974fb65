"""The spec and the status of a group's CPU pods: Ray nodes that run tasks, and hold no rank."""

from typing import Final

from pydantic import Field

from kubecollective.api.fields import (
    MAX_LABELS,
    EnvVar,
    LabelValue,
    PodTemplate,
    Resources,
    Toleration,
)
from kubecollective.api.model import Model

#: The name of their worker group in the RayCluster, which is in their names and in `ray.io/group`.
CPU_GROUP: Final = "cpu-pods"
MAX_CPU_PODS: Final = 1024


class CpuPods(Model):
    replicas: int = Field(default=1, ge=0, le=MAX_CPU_PODS)
    """The number of CPU pods. Changing it leaves the other pods alone, except in a Kueue queue."""

    resources: Resources = Field(default_factory=dict)
    """Requests and limits of each pod's container. Ray runs as many tasks in a pod as it has CPUs:
    its limit, or else its request, or else all of its node's."""

    node_selector: dict[str, LabelValue] = Field(default_factory=dict, max_length=MAX_LABELS)
    """Labels that a node must have to run these pods."""

    tolerations: list[Toleration] = Field(default_factory=list)
    """Tolerations, as in a pod."""

    env: list[EnvVar] = Field(default_factory=list)
    """Environment variables for the tasks. They override those in `spec.env`."""

    template: PodTemplate = Field(default_factory=dict)
    """A partial pod template, merged over the operator's. The tasks run in the container named
    `worker`."""


class CpuPodsStatus(Model):
    ready: int = 0
    """How many CPU pods are ready."""

    message: str | None = None
    """What is wrong with one that is not, if that is known."""
