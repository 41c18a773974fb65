"""A store for Gloo's process groups that outlives the epoch's own.

Gloo connects a group again through the store that it was made with, and each epoch has a new one.
So Gloo's groups are made with this store, which forwards to the present epoch's. The user's code
and other backends get the epoch's store itself, because one written in Python has no queues.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from kubecollective_worker.contracts.errors import LostProcessGroup

_FORWARDED = (
    *("add", "append", "check", "compare_set", "delete_key", "get", "has_extended_api"),
    *("multi_get", "multi_set", "num_keys", "set", "wait"),
)


class _LastingStore(dist.Store):  # type: ignore[misc]
    target: Any = None

    def clone(self) -> _LastingStore:
        """`split_group` gives its new group a clone, which must last too."""
        return self


def _forwarding(name: str) -> Callable[..., Any]:
    def method(self: _LastingStore, *args: Any) -> Any:
        if (target := self.target) is None:
            raise LostProcessGroup("this process group's store was closed when its epoch ended")
        return getattr(target, name)(*args)

    return method


for _name in _FORWARDED:
    setattr(_LastingStore, _name, _forwarding(_name))

#: One for the process, as torch's default process group is. C++ alone would not keep it alive.
_store = _LastingStore()


def forward_to(store: Any) -> None:
    """Make `store` the present one. Gloo groups that are made from it will last."""
    _install()
    _store.target = store


def close() -> None:
    _store.target = None


def expose(group: Any) -> None:
    """Make the present store the one that torch gives out for this group."""
    backend, _ = c10d._world.pg_map[group]
    c10d._world.pg_map[group] = (backend, dist.PrefixStore(f"{group.group_name}/", _store.target))


def serves(group: Any) -> bool:
    return getattr(group.get_group_store(), "_underlying_non_prefix_store", None) is _store


@functools.cache
def _install() -> None:
    create: Callable[..., Any] = c10d._new_process_group_helper

    # The names of the arguments are torch's.
    @functools.wraps(create)
    def create_to_last(
        group_size: int,
        group_rank: int | None,
        global_ranks_in_group: list[int],
        backend: str,
        store: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if backend == "gloo" and _is_present(store):
            store = _store
        return create(
            group_size, group_rank, global_ranks_in_group, backend, store, *args, **kwargs
        )

    c10d._new_process_group_helper = create_to_last


def _is_present(store: Any) -> bool:
    """Whether it is the present store, or the default process group's view of that."""
    target = _store.target
    if target is None or store is target:
        return target is not None
    is_default = dist.is_initialized() and store is c10d._get_default_store()
    return is_default and getattr(store, "underlying_store", None) is target
