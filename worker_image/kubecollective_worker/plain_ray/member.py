"""A user's actor as a rank of one group: `RankCore`, in a process that other code shares.

Steps come one at a time, between the actor's own methods. Control messages come on other threads,
and unblock a step that waits.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from typing import Any

import ray

from kubecollective_worker.backends import cuda
from kubecollective_worker.contracts.calls import OutputChunk, RankOutcome, Request
from kubecollective_worker.contracts.ranks import Address, RankInfo
from kubecollective_worker.plain_ray.capture import ThreadOutput
from kubecollective_worker.plain_ray.default_group import DefaultGroup
from kubecollective_worker.plain_ray.executor import ActorExecutor
from kubecollective_worker.plain_ray.messages import ActorPlacement, MemberSpec
from kubecollective_worker.process_groups import progress
from kubecollective_worker.rank.collectives import CallCollectives
from kubecollective_worker.rank.core import RankCore

#: torch's own default for Gloo. Calls and formations have their deadlines in the registry.
_COLLECTIVE_SECONDS = 1800
_EVERY_EPOCH = sys.maxsize

_default = DefaultGroup()


class Member:
    def __init__(
        self, spec: MemberSpec, instance: Any, loop: asyncio.AbstractEventLoop | None
    ) -> None:
        """`instance` is the user's actor, and `loop` its event loop if it is an async one."""
        self.spec = spec
        self._executor = ActorExecutor(CallCollectives(self._groups), instance, loop)
        self._core = RankCore(self._executor, users_process=True)
        #: The number and the output of the latest call.
        self._latest_call = (0, ThreadOutput())

    # Steps

    def placement(self) -> ActorPlacement:
        has_gpu = ray.get_gpu_ids() and cuda.count()
        _default.claim(self)
        return ActorPlacement(
            ray.get_runtime_context().get_node_id(),
            ray.util.get_node_ip_address(),
            cuda.current() if has_gpu else None,
            _default.owner is self,
        )

    def prepare(self, info: RankInfo, standalone: bool) -> Address | None:
        """Leave the epoch before, and start this one. Rank 0 returns the address of its store."""
        with self._core.step_lock:
            self._leave(info.epoch - 1)
            if standalone:
                _default.release(self)
            self._core.standalone = standalone
            self._core.prepare(info)
            return self._core.open_store(info) if info.rank == 0 else None

    def join(self, info: RankInfo, master: Address) -> None:
        self._core.join(info, master, _COLLECTIVE_SECONDS)

    def verify(self, info: RankInfo) -> None:
        self._core.verify(info, measure=False)

    def enter(self, info: RankInfo) -> None:
        with self._as_default():
            self._core.enter(info)

    def execute(self, epoch: int, call: int, request: Any) -> RankOutcome:
        """Run a call. `request` is a `Request`, or for a large one, a reference to it."""
        if not isinstance(request, Request):
            request = request.future().result()
        printed = ThreadOutput()
        self._latest_call = (call, printed)
        with self._as_default(), printed.capturing():
            outcome = self._core.execute(epoch, call, request, printed)
            self._executor.restore_modules()
            if outcome.reply and _default.owner is not self:
                # torch's count of the groups made belongs to the default group's owner.
                reply = dataclasses.replace(outcome.reply, groups_made=0)
                return dataclasses.replace(outcome, reply=reply)
            return outcome

    # Control messages

    def printed(self, call: int, offset: int) -> OutputChunk:
        latest, printed = self._latest_call
        return printed.read(offset) if latest == call else OutputChunk()

    def collectives_begun(self) -> dict[str, int]:
        return self._core.collectives_begun()

    def interrupt(self, call: int) -> None:
        self._core.interrupt(call)

    def end(self, epoch: int) -> None:
        self._core.end_and_wait(epoch)

    def quit(self) -> None:
        """Leave the group for good."""
        self._core.end_and_wait(_EVERY_EPOCH)
        with self._core.step_lock:
            self._leave(_EVERY_EPOCH)
            _default.release(self)

    @contextlib.contextmanager
    def _as_default(self) -> Iterator[None]:
        """Run a step with this group as torch's default one."""
        with self._core.step_lock:
            communicator = self._core.communicator
            if _default.owner is self or not communicator:
                yield
            else:
                with _default.replaced_by(communicator.group):
                    yield

    def _groups(self) -> dict[str, Any]:
        """The process groups whose collectives belong to this group's calls, by name."""
        if _default.owner is self:
            return progress.groups()
        group = self._core.communicator.group if self._core.communicator else None
        return {} if group is None else {group.group_name: group}

    def _leave(self, epoch: int) -> None:
        """Leave an epoch. Destroy the default process group only while no other replaces it."""
        owns = _default.owner is self and self._core.end(epoch)
        with _default.lock if owns else contextlib.nullcontext():
            self._core.leave(epoch)
