"""Process groups that owe nothing to torch's default one.

`new_group` takes its members from the default group, and dies with it. These are built from a
store alone. They stay out of torch's table of names, which is the list of what
`destroy_process_group()` shuts down, and keep their rows in the tables that collectives read.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from kubecollective_worker import ray_backend
from kubecollective_worker.rank import sockets
from kubecollective_worker.seat import Seat

_TABLES = ("_pg_map", "_pg_group_ranks", "_pg_backend_config")

_lock = threading.Lock()
_live: list[Standalone] = []


class _Table(dict[Any, Any]):
    """One of torch's tables by process group, of which it can clear only its own rows."""

    def clear(self) -> None:
        for group in self.keys() - {each.group for each in _live}:
            del self[group]


class Standalone:
    """Holds one such group. `sever` works from any thread, even during `connect`."""

    def __init__(self) -> None:
        self.group: Any = None
        self._backend = ""
        self._loops: set[str] = set()

    def connect(self, seat: Seat, store: Any, device: Any, timeout: timedelta) -> None:
        with _lock:
            _live.append(self)
        self._backend, name = seat.backend, f"{seat.role}/{seat.epoch}"
        if seat.backend == "ray":
            group = ray_backend.create(store, seat.rank, seat.world_size, timeout)
        else:
            group = dist.ProcessGroup(store, seat.rank, seat.world_size)
            attach = self._attach_nccl if seat.backend == "nccl" else self._attach_gloo
            attach(group, name, store, device, timeout)
        group._set_group_name(name)
        self.group = group
        ranks = {rank: rank for rank in range(seat.world_size)}
        rows = ((seat.backend, store), ranks, str(c10d.BackendConfig(seat.backend)))
        with _lock:
            for table, row in zip(_TABLES, rows, strict=True):
                if not isinstance(getattr(c10d, table), _Table):
                    setattr(c10d, table, _Table(getattr(c10d, table)))
                getattr(c10d, table)[group] = row

    def sever(self) -> None:
        for name, connections in sockets.gloo_loops().items():
            if name in self._loops:
                sockets.shut(connections)
        if self._backend == "ray" and (group := self.group) is not None:
            ray_backend.sever(group)

    def close(self) -> None:
        group, self.group = self.group, None
        with _lock:
            if self in _live:
                _live.remove(self)
            for table in _TABLES:
                getattr(c10d, table).pop(group, None)
        if group is not None:
            group.shutdown()

    def _attach_gloo(self, group: Any, name: str, store: Any, _: Any, timeout: timedelta) -> None:
        gloo = dist.ProcessGroupGloo
        options = _named(gloo._Options(), group, name, timeout)
        interfaces = filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
        # A device starts its loop at once, so the loop is known before it has any connection.
        with _lock:
            before = sockets.gloo_loops().keys()
            devices = [gloo.create_device(interface=interface) for interface in interfaces]
            options._devices = devices or [gloo.create_default_device()]
            self._loops = sockets.gloo_loops().keys() - before
        options._threads = 2 * len(options._devices)
        backend = gloo(store, group.rank(), group.size(), options)
        _register(group, dist.ProcessGroup.BackendType.GLOO, backend, "cpu", "cuda")

    def _attach_nccl(
        self, group: Any, name: str, store: Any, device: Any, timeout: timedelta
    ) -> None:
        options = _named(dist.ProcessGroupNCCL.Options(), group, name, timeout)
        # Mode 2 aborts the communicator on an error. The usual mode would end the whole process.
        with _variable("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2"):
            backend = dist.ProcessGroupNCCL(store, group.rank(), group.size(), options)
        group.bound_device_id = device
        _register(group, dist.ProcessGroup.BackendType.NCCL, backend, "cuda")
        backend.eager_connect_single_device(device)


def sever_all_others() -> None:
    """Sever the default group and the groups made from it, even those still being made."""
    with _lock:
        spared = {name for each in _live for name in each._loops}
        loops = sockets.gloo_loops()
    for name in loops.keys() - spared:
        sockets.shut(loops[name])
    for group in list(c10d._world.pg_names):
        if group.name() == "ray":
            ray_backend.sever(group)


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


def _named(options: Any, group: Any, name: str, timeout: timedelta) -> Any:
    options._timeout = timeout
    options.group_name = name
    options.global_ranks_in_group = list(range(group.size()))
    return options


def _register(group: Any, kind: Any, backend: Any, *devices: str) -> None:
    group._set_default_backend(kind)
    for device in devices:
        group._register_backend(torch.device(device), kind, backend)
