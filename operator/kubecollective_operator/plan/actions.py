"""What a plan can ask for. Doing any of it twice is harmless."""

from __future__ import annotations

from dataclasses import dataclass

from kubecollective.api import GroupStatus
from kubecollective_operator.model.observation import ObservedCluster, ObservedPod
from kubecollective_worker.contracts.protocol import Desired


@dataclass(frozen=True)
class AddFinalizer: ...


@dataclass(frozen=True)
class RemoveFinalizer: ...


@dataclass(frozen=True)
class CreateCluster:
    """Create the token Secret, the NetworkPolicy and the RayCluster."""


@dataclass(frozen=True)
class DeleteCluster:
    cluster: ObservedCluster


@dataclass(frozen=True)
class Resize:
    cluster: ObservedCluster
    role: str
    replicas: int
    #: The names of the pods that hold the ranks that go.
    remove: tuple[str, ...]


@dataclass(frozen=True)
class RemovePod:
    """Delete a pod without waiting for its kubelet."""

    pod: ObservedPod


@dataclass(frozen=True)
class Shield:
    """Create or delete the disruption budget."""

    cluster: ObservedCluster
    wanted: bool


@dataclass(frozen=True)
class Instruct:
    desired: Desired


Action = (
    AddFinalizer
    | RemoveFinalizer
    | CreateCluster
    | DeleteCluster
    | Resize
    | RemovePod
    | Shield
    | Instruct
)


@dataclass(frozen=True)
class Plan:
    """The status is stored first. The actions may rely on that."""

    status: GroupStatus
    actions: tuple[Action, ...] = ()
    #: Look again after so many seconds, even if no event comes.
    again: float | None = None
