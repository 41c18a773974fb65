"""Keeps torch's default process group, and those made from it, from one epoch to the next.

Models, device meshes and compiled code hold a process group or its name, and die with it. Gloo can
give a group new connections in place. So at the end of an epoch its groups are only suspended. In
the next rendezvous each rank says what it holds. If all have the same place as before, they connect
those groups again. If any is a new process, or their weights disagree, all destroy theirs.
"""

from __future__ import annotations

import json
import os
import time
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from kubecollective_worker.backends import blocked_calls
from kubecollective_worker.backends.base import named_groups
from kubecollective_worker.contracts.calls import Keeping, OptimizerSteps, stepped_unevenly
from kubecollective_worker.contracts.ranks import RankInfo
from kubecollective_worker.process_groups import lasting_store, models, optimizer_steps

#: torch 2.14 and 2.15 can reconfigure a group too, but have not been tested.
SUPPORTED = models.SUPPORTED and hasattr(dist, "_reconfigure")
#: Code that makes new groups in each epoch would otherwise collect them, and their threads.
MAX_GROUPS = 64
#: How long a thread may take to come out of a collective whose connections have been shut.
_THREAD_SECONDS = 2.0


@dataclass(frozen=True)
class Held:
    """The suspended process groups of one rank."""

    epoch: int
    rank: int
    world_size: int
    #: torch names the next group by this count.
    groups_made: int
    #: Each group's members, and this rank's handle for connecting it again, by its name.
    members: Mapping[str, Sequence[int]]
    handles: Mapping[str, str]
    #: As `models.bucket_layout`, by the group's name.
    buckets: Mapping[str, str] = field(default_factory=dict)
    #: The fields of `OptimizerSteps`. None if the rank has no DDP or FSDP2 model.
    steps: Sequence[Any] | None = None


_held: Held | None = None


def is_possible() -> bool:
    """Gloo can be told to connect each pair at its first use, and then hangs when reconnected."""
    lazy = os.environ.get("TORCH_GLOO_LAZY_INIT", "0").lower() in ("1", "t", "true", "y", "yes")
    return SUPPORTED and not lazy


def suspend(world: Any, info: RankInfo) -> bool:
    """Hold on to the aborted groups that can be connected again. Returns whether `world` can."""
    global _held
    _held = None
    groups = {name: group for name, group in named_groups().items() if _can_reconnect(group)}
    if world is not dist.group.WORLD or world not in groups.values() or len(groups) > MAX_GROUPS:
        return False
    if not _threads_have_left(list(groups.values())):
        return False
    try:
        models.reset(named_groups())
        buckets = {name: models.bucket_layout(group) for name, group in groups.items()}
        steps = optimizer_steps.in_call() if models.exist(groups) else None
    except Exception:  # A model in an unknown state must fail at its next use.
        traceback.print_exc()
        return False
    _destroy_all_but(list(groups))
    c10d._world.pg_coalesce_state.clear()
    members = {name: dist.get_process_group_ranks(group) for name, group in groups.items()}
    handles = {name: group.get_reconfigure_handle() for name, group in groups.items()}
    made = c10d._world.group_count
    _held = Held(info.epoch, info.rank, info.world_size, made, members, handles, buckets, steps)
    c10d._world.group_count = 0  # That tells a diagnosis that this rank has yet to join.
    return True


def resume(info: RankInfo, store: Any) -> Keeping:
    """Connect the suspended groups again, if all ranks can. All must call this, new ones too."""
    global _held
    own, _held = _held, None
    store.set(f"held/{info.rank}", json.dumps(own and asdict(own)))
    if own is None:
        return Keeping(possible=True)
    c10d._world.group_count = 1
    said = map(json.loads, store.multi_get([f"held/{rank}" for rank in range(info.world_size)]))
    held = [Held(**fields) for fields in said if fields]
    if len(held) < info.world_size or not (handles := agreed_handles(held, info.rank)):
        return Keeping(possible=True)
    if stepped_unevenly([OptimizerSteps(*each.steps) for each in held if each.steps]):
        return Keeping(possible=True, uneven_steps=True)
    _destroy_all_but(list(handles))
    c10d._world.group_count = max(each.groups_made for each in held)
    groups = named_groups()
    for name, members in handles.items():
        dist._reconfigure(info.epoch, members, groups[name]).wait()
        lasting_store.expose(groups[name])
        if len({held[member].buckets[name] for member in own.members[name]}) > 1:
            models.replace_reducers(groups[name])
    return Keeping(possible=True, kept=True)


def agreed_handles(held: Sequence[Held], rank: int) -> dict[str, list[str]]:
    """The members' handles, for each of this rank's groups that all its members hold.

    `held` is in the order of the new ranks. The result is in one order on all of them, so that no
    two wait for each other in different groups.
    """
    places = [(each.epoch, each.rank, each.world_size) for each in held]
    if places != [(held[0].epoch, place, len(held)) for place in range(len(held))]:
        return {}
    return {
        name: [held[member].handles[name] for member in members]
        for name, members in sorted(held[rank].members.items())
        if all(held[member].members.get(name) == members for member in members)
    }


def _can_reconnect(group: Any) -> bool:
    """Whether it is on Gloo alone, and was made from the role's own store."""
    if type(group) is not dist.ProcessGroup or not lasting_store.serves(group):
        return False
    parts = map(group._get_backend, group._device_types)
    return all(isinstance(part, dist.ProcessGroupGloo) for part in parts)


def _threads_have_left(groups: Sequence[Any]) -> bool:
    """A thread that has been admitted to an operation must not begin it on the new connections."""
    deadline = time.monotonic() + _THREAD_SECONDS
    while any(group in groups for group, _ in blocked_calls.current()):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True


def _destroy_all_but(names: Sequence[str]) -> None:
    for name, group in reversed(named_groups().items()):
        if name not in names:
            dist.destroy_process_group(group)
            models.forget_meshes()
