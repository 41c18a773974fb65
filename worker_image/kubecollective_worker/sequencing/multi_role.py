"""Calls that run on several roles together, such as the send and receive of a link broadcast.

Each role's part arrives as a call with the same `multi_role_id`. When all parts have arrived
they are queued at once, so any two multi-role calls have the same order in every role. No part
starts until all can. If one fails, the others are interrupted and the links between the roles form
again, so that none of its collectives pairs with a later call's.
"""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from kubecollective_worker.contracts.calls import Call, CallResult, LinkUse, ResultKind
from kubecollective_worker.sequencing import pairing
from kubecollective_worker.sequencing.interface import EpochEnd
from kubecollective_worker.sequencing.sequencer import Listener, Sequencer


class LinkControl(Protocol):
    """The operations on the links between roles that a multi-role call needs."""

    async def linked(self, roles: Collection[str]) -> None:
        """Wait until the links among `roles` are ready."""

    def unlink(self, roles: Collection[str]) -> None:
        """Abandon the links among `roles`, so that they form again."""


@dataclass
class _RoleCall:
    """One role's part of a multi-role call."""

    call: Call
    sequencer: Sequencer
    listener: Listener
    future: asyncio.Future[CallResult]
    #: The sequencer's future, once the call is queued.
    queued: asyncio.Future[CallResult] | None = None


class MultiRoleCalls:
    """Groups the submitted parts by `Call.step`, and runs each group as one multi-role call."""

    def __init__(self, links: LinkControl) -> None:
        self._links = links
        self._by_id: dict[str, _MultiRoleCall] = {}

    def submit(
        self, call: Call, sequencer: Sequencer, listener: Listener
    ) -> asyncio.Future[CallResult]:
        multi_role_call = self._by_id.setdefault(
            call.multi_role_id, _MultiRoleCall(self._links, call.roles)
        )
        part = _RoleCall(call, sequencer, listener, asyncio.get_running_loop().create_future())
        multi_role_call.add(part)
        if not part.future.done():
            part.future.add_done_callback(lambda _: self._by_id.pop(call.multi_role_id, None))
        return part.future


class _MultiRoleCall:
    """The parts of one multi-role call, which start and fail together. Implements `Together`."""

    def __init__(self, links: LinkControl, roles: tuple[str, ...]) -> None:
        self._links, self._roles = links, roles
        self._parts: list[_RoleCall] = []
        #: For each part that is ready to start, the end of its role's epoch.
        self._epoch_ends: list[asyncio.Future[EpochEnd]] = []
        #: For each part that has returned, what it began on links.
        self._link_uses: list[Sequence[LinkUse]] = []
        self._start_task: asyncio.Task[None] | None = None
        self._gate_open = asyncio.Event()
        self._started = False

    def add(self, part: _RoleCall) -> None:
        if any(other.sequencer is part.sequencer for other in self._parts):
            part.future.set_result(
                CallResult(ResultKind.REFUSED, "a role can have only one call in a step")
            )
            return
        self._parts.append(part)
        part.future.add_done_callback(self._on_part_done)
        if len(self._parts) == len(self._roles):
            for each in self._parts:
                each.queued = each.sequencer.submit(each.call, each.listener, self)
                each.queued.add_done_callback(partial(_copy_result, each.future))

    async def gate(self, epoch_end: asyncio.Future[EpochEnd]) -> None:
        """Hold each part until all are at the front of their queues."""
        self._epoch_ends.append(epoch_end)
        if len(self._epoch_ends) == len(self._roles):
            self._start_task = asyncio.create_task(self._start())
        await self._gate_open.wait()

    def check_links(self, uses: Sequence[LinkUse]) -> pairing.Unpaired | None:
        self._link_uses.append(uses)
        if len(self._link_uses) < len(self._roles):
            return None
        return pairing.on_links(use for part in self._link_uses for use in part)

    async def _start(self) -> None:
        await self._links.linked(self._roles)
        if any(epoch_end.done() for epoch_end in self._epoch_ends):
            self._fail_all("the call was not run, as a role formed again while it waited")
        else:
            self._started = True
        self._gate_open.set()

    def _fail_all(self, message: str) -> None:
        for part in self._parts:
            if not (pending := part.queued or part.future).done():
                pending.set_result(CallResult(ResultKind.UNAVAILABLE, message))

    def _on_part_done(self, future: asyncio.Future[CallResult]) -> None:
        if not future.cancelled() and future.result().kind is ResultKind.DONE:
            return
        outcome = "interrupted" if self._started else "not run"
        self._fail_all(f"the call was {outcome}, as another role's part of it failed")
        if self._start_task:
            self._start_task.cancel()
        self._gate_open.set()
        if self._started:
            self._started = False
            self._links.unlink(self._roles)


def _copy_result(future: asyncio.Future[CallResult], queued: asyncio.Future[CallResult]) -> None:
    if not future.done():
        future.set_result(queued.result())
