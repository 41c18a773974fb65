"""The `ray` backend of torch.distributed: shared memory inside a pod, Ray between pods.

From the top down:

    process_group   what torch calls
    calls           turns tensors into headers and raw memory
    work            keeps asynchronous calls in order
    collectives     each collective, as an agreement and then steps on two levels
    pod             the lower level: ranks that share memory
    leaders         the upper level: a tree and a ring over one rank of each pod
    postman         tagged messages between any two ranks, and news of those that left
    gateway, relay  the way out of a pod, and the way in
    rendezvous      builds all that

Importing this package imports neither torch nor Ray. A relay runs without torch, and a group
that fits in one pod runs without Ray.
"""

from __future__ import annotations

import importlib.util
import sys
from datetime import timedelta
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .process_group import RayProcessGroup

__all__ = ["create", "progress", "register", "sever"]


def register() -> None:
    """Make "ray" a backend of torch.distributed, and of ray.util.collective if Ray is imported."""
    import torch.distributed as dist

    if "ray" not in dist.Backend.backend_list:
        dist.Backend.register_backend("ray", create, devices=["cpu", "cuda"])
    if "ray" in sys.modules and importlib.util.find_spec("numpy"):  # Ray's module needs numpy.
        from . import ray_collective

        ray_collective.register()


def create(store: Any, rank: int, world_size: int, timeout: timedelta) -> RayProcessGroup:
    """Form a group with the other ranks that call this with the same c10d store."""
    from .process_group import RayProcessGroup
    from .rendezvous import join, swap_through

    swap = swap_through(store, rank, world_size, timeout)
    return RayProcessGroup(store, join(swap, rank, timeout.total_seconds()))


def sever(group: RayProcessGroup | None = None) -> None:
    """Make every blocked and later operation of `group`, or of all groups, raise. Thread-safe."""
    for each in _live_groups() if group is None else [group]:
        each.abort()


def progress() -> dict[str, tuple[int, int]]:
    """How many collectives this rank has entered and completed, by the name of the group."""
    return {group.getGroupName(): group.progress() for group in _live_groups()}


def _live_groups() -> list[RayProcessGroup]:
    # The module is absent, or half imported, only while no group has been made.
    return list(getattr(sys.modules.get(f"{__name__}.process_group"), "LIVE_GROUPS", ()))
