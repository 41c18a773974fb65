"""Creates, verifies, aborts and destroys one rank's process group."""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from kubecollective_worker import backends, ray_backend
from kubecollective_worker.backends import cuda, recorder
from kubecollective_worker.backends.base import GroupOptions, named_groups
from kubecollective_worker.backends.interfaces import interface_variables
from kubecollective_worker.contracts.calls import Keeping
from kubecollective_worker.contracts.errors import FormationError
from kubecollective_worker.contracts.protocol import VerificationReport
from kubecollective_worker.contracts.ranks import Address, RankInfo
from kubecollective_worker.host import environment, sockets
from kubecollective_worker.process_groups import (
    kept_groups,
    lasting_store,
    models,
    store,
    verification,
)
from kubecollective_worker.process_groups.ledger import Kind
from kubecollective_worker.process_groups.standalone import Standalone
from kubecollective_worker.process_groups.tracking import Tracker

#: The store listens before its address is published, so a longer wait cannot help.
_CONNECT = timedelta(seconds=5)


def bind_device(info: RankInfo) -> Any:
    """Make the rank's GPU current on this thread, and return it, or the CPU."""
    if info.gpu is not None and (count := cuda.count()):
        if info.gpu >= count:
            raise FormationError("NoCUDA", f"it needs GPU {info.gpu}, but sees only {count}")
        return cuda.bind(info.gpu)
    if backends.named(info.backend).needs_gpu:
        why = cuda.why_unavailable() or "the rank was given no GPU"
        raise FormationError("NoCUDA", f"{info.backend.upper()} needs CUDA: {why}")
    return torch.device("cpu")


class Communicator:
    """Serves one epoch. Rank 0 calls `open_store`; then all call `join` and `verify`.

    It makes torch's default process group, or with `standalone`, one that lives beside it. Ask a
    standalone group itself for its `rank()`: `dist.get_rank(group)` goes by the default group.

    With `keep_process`, nobody would replace this process, so it must outlive the group's failure
    even on a backend whose abort is not safe. With `link`, it serves a link and not a role.

    With `keep_groups`, the default group and those made from it go on to the next epoch's
    communicator, where the backend and torch allow that. See `kept_groups`.
    """

    def __init__(
        self,
        info: RankInfo,
        *,
        standalone: bool = False,
        keep_process: bool = False,
        link: bool = False,
        keep_groups: bool = False,
    ) -> None:
        self.info = info
        self.backend = backends.named(info.backend)
        #: The process group, from `join` until `leave`.
        self.group: Any = None
        #: Whether `verify` saw the group's collectives being counted, as hang detection needs.
        self.counted = False
        #: What `verify` found to be in use between pods, on a backend that chooses that itself.
        self.transport = ""
        #: From `join` on. The others wait for `open_store`, so that must not start CUDA first.
        self.device: Any = None
        self.tracker = Tracker(info.world_size)
        #: `join` completes it.
        self.keeping = Keeping(
            keep_groups and not standalone and self.backend.reconnects and kept_groups.is_possible()
        )
        #: Whether the user's code has been given the group.
        self.entered = False
        self._link = link
        self._standalone = Standalone() if standalone else None
        self._keep_process = keep_process
        self._variables = contextlib.ExitStack()
        self._store: Any = None
        self._master: Address | None = None
        self._join_seconds = 0.0
        environment.set_defaults(interface_variables(info.host) | recorder.variables())

    def open_store(self) -> Address:
        """Listen on a free port. It is held from here on, so nobody can take it in between."""
        self._store = store.open_store(self.info.host, 0, is_master=True, wait_for_workers=False)
        return Address(self.info.host, self._store.port)

    def join(self, master: Address, timeout: float) -> None:
        """`timeout` is torch's own, for this and for each later collective."""
        info, start, limit = self.info, time.perf_counter(), timedelta(seconds=timeout)
        self.device = bind_device(info)  # Each thread has its own current device.
        self._master = master
        if self._store is None:
            self._store = dist.TCPStore(master.host, master.port, timeout=_CONNECT)
        self._store.set_timeout(limit)
        ray_backend.register()
        name = f"{info.role}/{info.epoch}"
        own_store = dist.PrefixStore(name, self._store)
        variables = environment.changed(
            self.backend.keep_process_variables if self._keep_process else {}
        )
        if self._standalone:
            options = GroupOptions(name, own_store, info.rank, info.world_size, self.device, limit)
            with variables:
                self._standalone.connect(self.backend, options)
            self.group = self._standalone.group
            self.tracker.add(self.group, name, Kind.LINK if self._link else Kind.ROLE)
        else:
            self.tracker.follow_default_group()
            self._variables.enter_context(variables)  # The user's subgroups need them too.
            if self.keeping.possible:
                self._resume_or_create(own_store, limit)
            else:
                self._create_default_group(own_store, limit)
            self.group = dist.group.WORLD
        self._join_seconds = time.perf_counter() - start

    def verify(self, measure: bool) -> VerificationReport | None:
        device = self.backend.collective_device(self.device)
        before, start = self.backend.counts(), time.perf_counter()
        verification.check_values(self.group, device, self.info.epoch)
        for group in self._kept_subgroups():
            verification.check_values(group, device, self.info.epoch)
        first = self._join_seconds + time.perf_counter() - start
        self.counted = verification.was_counted(self.backend, before)
        self.transport = self.backend.chosen_transport(self.group)
        measured = verification.measure(self.group, device, first) if measure else None
        if measure and self.backend.needs_gpu:
            cuda.release_memory()
        return measured and replace(measured, hang_detection=self.counted)

    def abort(self) -> None:
        """Make all that waits on a peer raise, where that is safe. Any thread may call this."""
        abortable = [each for each in backends.ALL if each.survives_abort or self._keep_process]
        if not self._standalone:
            for backend in reversed(abortable):  # A subgroup may have any backend.
                backend.abort_named_groups()
        elif self.backend in abortable:
            self._standalone.abort()
        if self._master:
            sockets.shut_connections_to(self._master)

    def leave(self) -> None:
        group, self.group, self._store = self.group, None, None
        self.tracker.close(
            f"this process group of the link {self.info.role!r} has ended, as it does when a peer "
            "is gone or a call fails. Ask ctx.link() for the present one at each use"
            if self._link
            else f"this process group was destroyed when epoch {self.info.epoch} ended"
        )
        if self._standalone:
            self._standalone.close()
            return
        self._variables.close()
        lasting_store.close()
        # To keep the new groups of a failed formation would hide that the user's were lost.
        is_users = self.entered or self.keeping.kept
        if not (self.keeping.possible and is_users and kept_groups.suspend(group, self.info)):
            _destroy_default_group()
        for backend in backends.ALL:  # The next epoch's groups will have the same names.
            backend.recorder.ignore_unfinished()

    def _create_default_group(self, own_store: Any, timeout: timedelta) -> None:
        dist.init_process_group(
            self.info.backend,
            store=own_store,
            rank=self.info.rank,
            world_size=self.info.world_size,
            timeout=timeout,
            # With a device, NCCL connects now, and not in the user's first collective.
            device_id=self.device if self.backend.needs_gpu else None,
        )

    def _resume_or_create(self, own_store: Any, timeout: timedelta) -> None:
        lasting_store.forward_to(own_store)
        self.keeping = kept_groups.resume(self.info, own_store)
        if self.keeping.kept:
            self.tracker.add_kept_groups()
        else:
            _destroy_default_group()
            self._create_default_group(own_store, timeout)
            lasting_store.expose(dist.group.WORLD)

    def _kept_subgroups(self) -> list[Any]:
        groups = sorted(named_groups().items()) if self.keeping.kept else []
        return [group for _, group in groups if group is not self.group]


def _destroy_default_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
        models.forget_meshes()
    # A failed init leaves this at 1, and the next one would then wait under the wrong name.
    dist.distributed_c10d._world.group_count = 0
