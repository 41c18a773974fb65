"""What the coordinator, a pod's snapshot store and the ranks tell each other about snapshots."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from kubecollective_worker.contracts.ranks import Address

#: Set in a rank whose pod keeps snapshots for it.
SNAPSHOTS_VARIABLE = "KUBECOLLECTIVE_SNAPSHOTS"
#: How long a pod that is told to stop waits to hear from its coordinator which pods stay.
STOP_ORDER_SECONDS = 2.0


class Stop(str, Enum):
    """What a job's loops do when their epoch is ended on purpose. A later one overrules."""

    SNAPSHOT = "snapshot"
    #: No pod stays that could hold a snapshot.
    CHECKPOINT = "checkpoint"
    #: A rank is gone or stalled, so the others cannot end their step.
    TOO_LATE = "too late"


@dataclass(frozen=True)
class StoreSettings:
    """The coordinator's orders for one pod's store."""

    #: Authenticates the role's stores and ranks. A new one begins a new run, with empty stores.
    secret: str
    epoch: int
    #: The first epoch of the newest process. What ranks had before it is lost.
    state_epoch: int
    #: In bytes.
    memory: int
    copies: int
    world_size: int
    #: The fewest pods that the role may go on with.
    least_pods: int
    is_elastic: bool = False
    #: Whether ranks have run before this epoch.
    restarted: bool = False
    #: Whether all pods that hold a copy of this pod's parts are on different nodes.
    on_other_nodes: bool = True
    #: The stores that get a copy of this pod's parts.
    targets: tuple[Address, ...] = ()
    #: Those that get one if some pod has too little memory for that. All pods then hold as many.
    even_targets: tuple[Address, ...] = ()
    #: In a pod that will have no rank in the next epoch: the stores of those that will.
    successors: tuple[Address, ...] = ()
    #: The stores of the role's pods that hold no rank. They may have parts from an earlier epoch.
    outsiders: tuple[Address, ...] = ()
    stop: Stop | None = None

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> StoreSettings:
        lists = ("targets", "even_targets", "successors", "outsiders")
        typed = {name: tuple(Address(**each) for each in data[name]) for name in lists}
        return cls(**{**data, **typed, "stop": data["stop"] and Stop(data["stop"])})


class SnapshotId(NamedTuple):
    """Later snapshots compare greater, also after a job has gone back to an earlier step."""

    epoch: int
    serial: int


NO_SNAPSHOT = SnapshotId(0, 0)


class PartId(NamedTuple):
    """One rank's share of one snapshot."""

    #: Tells one `State` from another.
    key: str
    snapshot: SnapshotId
    rank: int

    @classmethod
    def from_json(cls, data: list[Any]) -> PartId:
        return cls(data[0], SnapshotId(*data[1]), data[2])


class Manifest(NamedTuple):
    """What a part holds."""

    step: int
    world_size: int
    #: For each item, where its bytes start and how many they are.
    extents: list[tuple[int, int]]
    #: For each item, what it is. Only ranks read these.
    items: list[Any]
    #: For each item, its CRC-32. The store that seals the part computes them.
    checksums: list[int]
    #: Whether its loop had ended.
    is_final: bool = False


class StoreError(Exception):
    """A store has refused a request, or what it sent is damaged."""
