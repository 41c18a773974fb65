"""The `ray` backend of torch.distributed: shared memory inside a pod, Gloo or Ray between pods.

A "pod" here is any set of ranks that can share memory. Its lowest rank is its "leader".

A collective goes down through these modules:

    process_group      the `ProcessGroup` that torch calls
    observer           tells the runtime of each operation, so that it can check their pairing
    work               its `Work` handles, and the queue that orders asynchronous collectives
    operations         validates the tensors, and gets their raw memory from `staging`
    collectives        checks that ranks agree (`agreement`), and chooses an algorithm
    tree               between pods: the check, and small data with it
    ring, all_to_all   between pods: large data, in `pieces` that a `pipeline` overlaps
    intra_pod          the steps inside a pod, through shared memory (`segment`, `semaphore`)
    channel            the messages between pods: through Ray, or in `gloo_channel`, through Gloo

A message from `send`, or from the channel through Ray, goes through these:

    transport          matches sends with receives, between any two ranks
    ipc                carries chunks between the processes of one pod
    direct_messages    carries them between pods through Gloo; without Gloo, the next two do
    gateway            a thread in the leader, which sends chunks to other pods through Ray
    relay              a Ray actor in each pod, which receives them

The last two always carry the notices of exits, since a closed connection does not say why.

`rendezvous` builds all of this when a group forms, with `descriptor_server`. `transport_choice`
decides whether there is a `gloo_mesh`. `layout` says which ranks share a pod, and `group_state`
which have exited. `ray_collective` adapts the backend to `ray.util.collective`.

Importing this package imports neither torch nor Ray. A relay runs without torch, and a group
that fits in one pod runs without Ray.
"""

from __future__ import annotations

import importlib.util
import sys
from collections import deque
from datetime import timedelta
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .process_group import RayProcessGroup

__all__ = ["LATEST_COLLECTIVES", "abort", "create", "progress", "register"]

#: When each of this process's latest collectives began, in seconds since 1970, and its seconds.
LATEST_COLLECTIVES: deque[tuple[float, float]] = deque(maxlen=2000)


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
    from .rendezvous import join, meet_in_store

    meeting = meet_in_store(store, rank, world_size, timeout)
    return RayProcessGroup(store, join(meeting, rank, timeout.total_seconds()))


def abort(group: RayProcessGroup | None = None) -> None:
    """Make every blocked and later operation of `group`, or of all groups, raise. Thread-safe."""
    for each in _live_groups() if group is None else [group]:
        each.abort()


def progress() -> dict[str, tuple[int, int]]:
    """How many collectives this rank has entered and completed, by the name of the group."""
    return {group.getGroupName(): group.progress() for group in _live_groups()}


def _live_groups() -> list[RayProcessGroup]:
    # The module is absent, or half imported, only while no group has been made.
    return list(getattr(sys.modules.get(f"{__name__}.process_group"), "LIVE_GROUPS", ()))
