"""Create, find and destroy groups, with the signatures of `ray.experimental.collective`."""

from __future__ import annotations

import contextlib
import math
import uuid
from collections.abc import Iterable
from typing import Any

import ray
from ray.exceptions import RayActorError

from kubecollective.actor_groups.handle import ActorGroup, refuse_to_wait_for_self
from kubecollective.client import packing
from kubecollective.errors import GroupUnavailable
from kubecollective_worker import backends
from kubecollective_worker.contracts.calls import CallResult
from kubecollective_worker.plain_ray import registry as registries
from kubecollective_worker.plain_ray.messages import GroupRecord

#: The names of the groups that this process has made and not destroyed, by uid.
_made: dict[str, str] = {}


def create_collective_group(
    actors: Iterable[Any], backend: str, name: str | None = None, *, timeout: float = 120
) -> ActorGroup:
    """Form and verify a group in which `actors[i]` has rank i. If that fails, nothing is left.

    An actor can be in one group per backend. `timeout` includes the wait for the actors to start
    and to finish the methods that they were sent earlier.
    """
    if name is not None and not (isinstance(name, str) and name):
        raise ValueError(f"name must be a non-empty string or None, not {name!r}")
    if not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    uid = str(uuid.uuid4())
    record = GroupRecord(uid, name or uid, _backend(backend), _handles(actors))
    if not record.actors:
        raise ValueError("a group needs at least one actor")
    for rank, actor in enumerate(record.actors):
        if (first := record.actors.index(actor)) != rank:
            raise ValueError(f"all actors must be unique, but actors[{rank}] is actors[{first}]")
    refuse_to_wait_for_self(record.actors)
    for _ in range(3):  # An idle registry may be ending just now.
        registry = registries.find_or_start()
        try:
            error = ray.get(registry.create.remote(record, timeout))
        except RayActorError as death:
            cause = death
            continue
        except BaseException:
            registry.destroy.remote(record.name, uid)
            raise
        if error:
            raise packing.error_for(error) if isinstance(error, CallResult) else error
        _made[uid] = record.name
        return ActorGroup(registry, record)
    raise GroupUnavailable(f"the groups' registry actor does not start: {cause}") from cause


def get_collective_groups(actors: Iterable[Any], backend: str | None = None) -> list[ActorGroup]:
    """The groups of this Ray namespace that hold all of `actors`, whichever process made them."""
    wanted = set(_handles(actors or ()))
    names = backends.NAMES if backend is None else (_backend(backend),)
    registry = registries.find()
    records: list[GroupRecord] = []
    with contextlib.suppress(RayActorError):
        records = ray.get(registry.records.remote()) if registry else []
    return [
        ActorGroup(registry, record)
        for record in records
        if record.backend in names and wanted <= set(record.actors)
    ]


def destroy_collective_group(group_or_name: ActorGroup | str) -> None:
    """End the group's calls and free its actors for another, even if some are busy or dead."""
    if isinstance(group_or_name, ActorGroup):
        name, uid, registry = group_or_name.name, group_or_name._record.uid, group_or_name._registry
    elif isinstance(group_or_name, str):
        name, uid, registry = group_or_name, None, registries.find()
    else:
        raise ValueError(f"expected a group or its name, not {group_or_name!r}")
    found = _destroy(registry, name, uid)
    # A group of our own may have gone with the last of its actors, and that is no mistake.
    for own in [own for own, made in list(_made.items()) if made == name and uid in (None, own)]:
        found |= _made.pop(own, None) is not None
    if not found:
        raise ValueError(f"no group with name {name} was found")


def destroy_all_collective_groups() -> None:
    """Destroy the groups that this process made, and leave those of others."""
    for uid, name in list(_made.items()):
        _destroy(registries.find(), name, uid)
        _made.pop(uid, None)


def _destroy(registry: Any | None, name: str, uid: str | None) -> bool:
    try:
        return registry is not None and bool(ray.get(registry.destroy.remote(name, uid)))
    except RayActorError:  # Its groups ended with it.
        return False


def _backend(backend: str) -> str:
    if not isinstance(backend, str) or backend.lower() not in backends.NAMES:
        raise ValueError(f"backend must be one of {', '.join(backends.NAMES)}, not {backend!r}")
    return backend.lower()


def _handles(actors: Iterable[Any]) -> tuple[Any, ...]:
    if isinstance(actors, ray.actor.ActorHandle):
        raise TypeError("expected a list of actors, not one actor")
    handles = tuple(actors)
    for index, actor in enumerate(handles):
        if not isinstance(actor, ray.actor.ActorHandle):
            raise TypeError(f"actors[{index}] is {actor!r}, not a handle from Class.remote()")
    return handles
