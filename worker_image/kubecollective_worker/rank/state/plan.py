"""Decides which rank stores what, with torch's save planner, and checks that it fits."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch.distributed.checkpoint import DefaultSavePlanner, SavePlan, WriteItem

from kubecollective_worker.contracts.limits import MIB, describe_size
from kubecollective_worker.contracts.ranks import Address
from kubecollective_worker.contracts.snapshots import StoreSettings
from kubecollective_worker.rank.state.world import World

_ALIGNMENT = 64


@dataclass(frozen=True)
class Plan:
    """One rank's part."""

    items: list[WriteItem]
    #: The bytes of outlines that it has room for.
    outline_room: int
    size: int


class _Offer(NamedTuple):
    """All that one rank could store, and the stores that would hold it."""

    plan: SavePlan
    outline_room: int
    holders: tuple[Address, ...]


def planner_of(tensors: Mapping[str, torch.Tensor]) -> DefaultSavePlanner:
    planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner(dict(tensors))
    return planner


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def outline_bytes(outlines: Mapping[str, bytes]) -> int:
    return sum(aligned(len(data)) for data in outlines.values())


def make(
    planner: DefaultSavePlanner,
    outlines: Mapping[str, bytes],
    world: World,
    store: Address,
    settings: StoreSettings,
) -> Plan:
    """Every rank calls it. All raise `MemoryError` if any pod has too little room."""

    def on_first(offers: list[_Offer]) -> Sequence[Plan | str]:
        saved, _ = planner.create_global_plan([offer.plan for offer in offers])
        plans = [
            Plan(each.items, offer.outline_room, _bytes(each.items) + offer.outline_room)
            for each, offer in zip(saved, offers, strict=True)
        ]
        parts = [(plan.size, offer.holders) for plan, offer in zip(plans, offers, strict=True)]
        problem = shortage(parts, settings)
        return [problem] * len(plans) if problem else plans

    local = planner.create_local_plan()
    local = replace(local, items=[item for item in local.items if _bytes([item])])
    # A power of two stays the same across restarts, so the store can reuse its buffers.
    room = 1 << max(outline_bytes(outlines) * 5 // 4, 1 << 16).bit_length()
    answer = world.decide(_Offer(local, room, (store, *settings.targets)), on_first)
    if isinstance(answer, str):
        raise MemoryError(answer)
    return answer


def shortage(parts: Sequence[tuple[int, Sequence[Address]]], settings: StoreSettings) -> str:
    """Say what is missing for parts of these sizes in these stores, or nothing if they fit."""
    held: Counter[Address] = Counter()
    for size, holders in parts:
        held.update(dict.fromkeys(holders, size))
    total, pods = sum(size for size, _ in parts), len({holders[0] for _, holders in parts})
    # The latest whole snapshot stays while the next is written. A single copy is handed over.
    snapshots = 3 if settings.copies == 1 and pods > 1 else 2
    needed, when = snapshots * max(held.values()), ""
    if (least := settings.least_pods) < pods:
        at_least = snapshots * total * min(settings.copies, least) / least
        if at_least > needed:
            needed, when = math.ceil(at_least), " at minReplicas"
    if needed <= settings.memory:
        return ""
    return (
        f"the state has {describe_size(total)}, so{when} a pod needs {describe_size(needed)} "
        f"for its snapshots, and recovery.snapshots.memory is {describe_size(settings.memory)}. "
        f"Set it to at least {math.ceil(needed / MIB)}Mi"
    )


def _bytes(items: Iterable[WriteItem]) -> int:
    tensors = (item.tensor_data for item in items)
    return sum(aligned(math.prod(t.chunk.sizes) * t.properties.dtype.itemsize) for t in tensors)
