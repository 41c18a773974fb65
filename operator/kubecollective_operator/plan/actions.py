"""`Plan`, and the actions that it can hold. Every action is idempotent."""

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
class ApplyScale:
    """Move the `replicas` that `kubectl scale` has written to the group's only role."""

    replicas: int


@dataclass(frozen=True)
class CreateCluster:
    """Create the token Secret, the NetworkPolicy and the RayCluster."""


@dataclass(frozen=True)
class RepairSecretAndPolicy:
    """Create the token Secret and the NetworkPolicy, if they are missing."""


@dataclass(frozen=True)
class DeleteCluster:
    cluster: ObservedCluster


@dataclass(frozen=True)
class ResizeRole:
    """Patch one role's replicas in the RayCluster."""

    cluster: ObservedCluster
    role: str
    replicas: int
    #: The names of the pods to delete, if the role shrinks.
    remove: tuple[str, ...]


@dataclass(frozen=True)
class AvoidNodes:
    """Patch the RayCluster, so that its new worker pods stay off exactly these nodes."""

    cluster: ObservedCluster
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class DeletePod:
    """Delete a pod that works, with its grace period."""

    pod: ObservedPod


@dataclass(frozen=True)
class RemovePod:
    """Force-delete a pod, without waiting for its kubelet.

    If a finalizer keeps it, it is taken out of the RayCluster, so that KubeRay replaces it.
    """

    pod: ObservedPod


@dataclass(frozen=True)
class SetDisruptionBudget:
    """Create or delete the group's PodDisruptionBudget."""

    cluster: ObservedCluster
    present: bool


@dataclass(frozen=True)
class SendDesiredState:
    """Send the desired state to the group's coordinator."""

    desired: Desired


@dataclass(frozen=True)
class SaveLog:
    """Fetch an attempt's log from the coordinator, and create its Secret, in the background."""

    epoch: int
    secret: str


Action = (
    AddFinalizer
    | RemoveFinalizer
    | ApplyScale
    | CreateCluster
    | RepairSecretAndPolicy
    | DeleteCluster
    | ResizeRole
    | AvoidNodes
    | DeletePod
    | RemovePod
    | SetDisruptionBudget
    | SendDesiredState
    | SaveLog
)


@dataclass(frozen=True)
class Plan:
    """A new status and the actions to apply. The status is stored before any action runs."""

    status: GroupStatus
    actions: tuple[Action, ...] = ()
    #: Reconcile again after this many seconds, even without an event.
    requeue_after: float | None = None
