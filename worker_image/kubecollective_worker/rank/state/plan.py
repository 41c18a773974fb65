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
    #: Whether the copies go to the even targets.
    evenly: bool
    #: The memory that is left in the fullest pod.
    spare_bytes: int


class _Offer(NamedTuple):
    """All that one rank could store, and the stores that would hold it."""

    plan: SavePlan
    outline_room: int
    holders: tuple[Address, ...]
    even_holders: tuple[Address, ...]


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
        pairs = list(zip(saved, offers, strict=True))
        sizes = [_bytes(each.items) + offer.outline_room for each, offer in pairs]
        needed, when = _needed(sizes, [offer.holders for offer in offers], settings)
        if evenly := needed > settings.memory:
            needed, when = _needed(sizes, [offer.even_holders for offer in offers], settings)
        if needed > settings.memory:
            return [
                f"the state has {describe_size(sum(sizes))}, so{when} a pod needs "
                f"{describe_size(needed)} for its snapshots, and recovery.snapshots.memory is "
                f"{describe_size(settings.memory)}. Set it to at least {math.ceil(needed / MIB)}Mi"
            ] * len(offers)
        return [
            Plan(each.items, offer.outline_room, size, evenly, settings.memory - needed)
            for (each, offer), size in zip(pairs, sizes, strict=True)
        ]

    local = planner.create_local_plan()
    local = replace(local, items=[item for item in local.items if _bytes([item])])
    # A power of two stays the same across restarts, so the store can reuse its buffers.
    room = 1 << max(outline_bytes(outlines) * 5 // 4, 1 << 16).bit_length()
    offer = _Offer(local, room, (store, *settings.targets), (store, *settings.even_targets))
    answer = world.decide(offer, on_first)
    if isinstance(answer, str):
        raise MemoryError(answer)
    return answer


def _needed(
    sizes: Sequence[int], holders: Sequence[Sequence[Address]], settings: StoreSettings
) -> tuple[int, str]:
    """The most bytes that a pod needs for parts of these sizes in these stores, and when."""
    held: Counter[Address] = Counter()
    for size, stores in zip(sizes, holders, strict=True):
        held.update(dict.fromkeys(stores, size))
    pods, least = len({stores[0] for stores in holders}), settings.least_pods
    # The latest whole snapshot stays while the next is written. A single copy is handed over.
    snapshots = 3 if settings.copies == 1 and pods > 1 else 2
    now = snapshots * max(held.values())
    at_least = math.ceil(snapshots * sum(sizes) * min(settings.copies, least) / least)
    return (at_least, " at minReplicas") if least < pods and at_least > now else (now, "")


def _bytes(items: Iterable[WriteItem]) -> int:
    tensors = (item.tensor_data for item in items)
    return sum(aligned(math.prod(t.chunk.sizes) * t.properties.dtype.itemsize) for t in tensors)
