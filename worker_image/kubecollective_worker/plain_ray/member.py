"""One actor's seat in one group.

Steps come one at a time, in the actor's turn. Orders come on other threads, and free a step that
is stuck.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import ray
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from kubecollective_worker.backends import cuda
from kubecollective_worker.contracts.calls import OutputChunk, RankOutcome, Request
from kubecollective_worker.contracts.errors import Interrupted
from kubecollective_worker.contracts.ranks import Address, RankInfo
from kubecollective_worker.plain_ray.capture import Capture
from kubecollective_worker.plain_ray.executor import ActorExecutor
from kubecollective_worker.plain_ray.messages import Invitation, Place
from kubecollective_worker.plain_ray.work import Work
from kubecollective_worker.process_groups import progress
from kubecollective_worker.process_groups.communicator import Communicator, bind_device
from kubecollective_worker.rank.collectives import CallCollectives

T = TypeVar("T")

#: torch's own default for Gloo. Calls and formations have their deadlines in the keeper.
_COLLECTIVE_SECONDS = 1800
_ABORT_INTERVAL = 0.05


class _DefaultGroup:
    """torch has one for the process. The first group to ask has it, and lends it to the others."""

    def __init__(self) -> None:
        self.owner: Member | None = None
        self.lock = threading.RLock()

    @contextlib.contextmanager
    def lent_to(self, group: Any) -> Iterator[None]:
        """Without this, a plain `dist.all_reduce` in one group's call would run on another."""
        with self.lock:
            previous = dist.group.WORLD
            users_own = previous is not None and self.owner is None
            c10d._update_default_pg(previous if users_own else group)
            try:
                yield
            finally:
                c10d._update_default_pg(previous)


_default = _DefaultGroup()


class Member:
    def __init__(
        self, invitation: Invitation, instance: Any, loop: asyncio.AbstractEventLoop | None
    ) -> None:
        self.invitation = invitation
        self._executor = ActorExecutor(CallCollectives(self._groups), instance, loop)
        self._communicator: Communicator | None = None
        self._ended_epoch = self._ended_call = 0
        #: The epoch and the call of the latest step.
        self._work = (0, 0, Work())
        self._printed = (0, Capture())
        self._stepping = threading.RLock()
        self._changing = threading.Lock()

    # Steps

    def place(self) -> Place:
        has_gpu = ray.get_gpu_ids() and cuda.count()
        with _default.lock:
            if _default.owner is None and not dist.is_initialized():
                _default.owner = self
        return Place(
            ray.get_runtime_context().get_node_id(),
            ray.util.get_node_ip_address(),
            cuda.current() if has_gpu else None,
            _default.owner is self,
        )

    def prepare(self, info: RankInfo, standalone: bool) -> Address | None:
        with self._stepping:
            self._leave()
            if standalone:
                self._give_up_default()
            if info.epoch <= self._ended_epoch:
                raise Interrupted
            self._communicator = Communicator(info, standalone=standalone, keep_process=True)
        return self._step(info.epoch, Communicator.open_store) if info.rank == 0 else None

    def join(self, epoch: int, master: Address) -> None:
        self._step(epoch, lambda communicator: communicator.join(master, _COLLECTIVE_SECONDS))

    def verify(self, epoch: int) -> None:
        self._step(epoch, lambda communicator: communicator.verify(measure=False))

    def enter(self, epoch: int) -> None:
        with self._as_default():
            self._step(epoch, lambda own: self._executor.formed(own.info, own.device, own.group))

    def execute(self, epoch: int, call: int, request: Any) -> RankOutcome:
        if not isinstance(request, Request):
            request = request.future().result()
        capture, reply = Capture(), None
        self._printed = (call, capture)
        with self._stepping:
            if not request.resume:
                self._executor.begin()
            with contextlib.suppress(Interrupted), self._as_default(), capture.of_this_thread():
                reply = self._step(epoch, lambda _: self._executor.execute(request), call)
            self._executor.restore_modules()
            if reply and _default.owner is not self:
                reply = dataclasses.replace(reply, groups_made=0)
            counted = self._communicator is not None and self._communicator.counted
            return self._executor.outcome(reply, capture.read(), counted)

    # Orders

    def printed(self, call: int, offset: int) -> OutputChunk:
        latest, capture = self._printed
        return capture.read(offset) if latest == call else OutputChunk()

    def interrupt(self, call: int) -> None:
        with self._changing:
            self._ended_call = max(self._ended_call, call)
            if 0 < self._work[1] <= call:
                self._work[2].interrupt()

    def end(self, epoch: int) -> None:
        """Free all that waits in this epoch. Return when no step of it is running."""
        while True:  # Once is not enough: a rendezvous goes on opening connections.
            with self._changing:
                self._ended_epoch = max(self._ended_epoch, epoch)
                if self._work[0] <= epoch:
                    self._work[2].interrupt()
                if not self._communicator or self._communicator.info.epoch > epoch:
                    return
                self._communicator.abort()
            if self._stepping.acquire(blocking=False):
                self._stepping.release()
                return
            time.sleep(_ABORT_INTERVAL)

    def quit(self) -> None:
        self.end(sys.maxsize)
        with self._stepping:
            self._leave()
            self._give_up_default()

    def _step(self, epoch: int, step: Callable[[Communicator], T], call: int = 0) -> T:
        with self._stepping:
            with self._changing:
                communicator, work = self._communicator, Work()
                if not communicator or epoch <= self._ended_epoch or 0 < call <= self._ended_call:
                    raise Interrupted
                self._work = (epoch, call, work)
            bind_device(communicator.info)  # Each thread of a pool has its own current device.
            return work.run(lambda: step(communicator))

    @contextlib.contextmanager
    def _as_default(self) -> Iterator[None]:
        with self._stepping:
            if _default.owner is self or not self._communicator:
                yield
            else:
                with _default.lent_to(self._communicator.group):
                    yield

    def _groups(self) -> dict[str, Any]:
        if _default.owner is self:
            return progress.groups()
        group = self._communicator.group if self._communicator else None
        return {} if group is None else {group.group_name: group}

    def _leave(self) -> None:
        with self._changing:
            communicator, self._communicator = self._communicator, None
        if communicator:
            communicator.abort()
            with _default.lock if _default.owner is self else contextlib.nullcontext():
                communicator.leave()

    def _give_up_default(self) -> None:
        if _default.owner is self:
            _default.owner = None
