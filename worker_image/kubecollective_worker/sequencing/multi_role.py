"""Steps that several roles take together, such as the two sides of a broadcast over a link.

Each side arrives as a call to its own role. When all are here they are queued at once, so any two
steps have the same order in every role. None starts until all can. If one fails, the others are
interrupted and the links between them form again, so nothing of it pairs with a later step.
"""

from __future__ import annotations

import asyncio
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from kubecollective_worker.contracts.calls import Call, CallResult, ResultKind
from kubecollective_worker.sequencing.interface import EpochEnd
from kubecollective_worker.sequencing.sequencer import Listener, Sequencer


class Links(Protocol):
    async def linked(self, roles: Collection[str]) -> None: ...

    def unlink(self, roles: Collection[str]) -> None: ...


@dataclass
class _Side:
    call: Call
    sequencer: Sequencer
    listener: Listener
    answer: asyncio.Future[CallResult]
    #: The sequencer's answer, once the call is queued.
    queued: asyncio.Future[CallResult] | None = None


class MultiRoleCalls:
    def __init__(self, links: Links) -> None:
        self._links = links
        self._gathering: dict[str, _Meeting] = {}

    def submit(
        self, call: Call, sequencer: Sequencer, listener: Listener
    ) -> asyncio.Future[CallResult]:
        meeting = self._gathering.setdefault(call.step, _Meeting(self._links, call.step_roles))
        side = _Side(call, sequencer, listener, asyncio.get_running_loop().create_future())
        meeting.add(side)
        if not side.answer.done():
            side.answer.add_done_callback(lambda _: self._gathering.pop(call.step, None))
        return side.answer


class _Meeting:
    def __init__(self, links: Links, roles: tuple[str, ...]) -> None:
        self._links, self._roles = links, roles
        self._sides: list[_Side] = []
        #: For each side that is ready to start, the end of its role's epoch.
        self._endings: list[asyncio.Future[EpochEnd]] = []
        self._linking: asyncio.Task[None] | None = None
        self._open = asyncio.Event()
        self._started = False

    def add(self, side: _Side) -> None:
        if any(other.sequencer is side.sequencer for other in self._sides):
            side.answer.set_result(
                CallResult(ResultKind.REFUSED, "a role can take only one side of a step")
            )
            return
        self._sides.append(side)
        side.answer.add_done_callback(self._side_ended)
        if len(self._sides) == len(self._roles):
            for each in self._sides:
                each.queued = each.sequencer.submit(each.call, each.listener, self._gate)
                each.queued.add_done_callback(partial(_pass_on, each.answer))

    async def _gate(self, ending: asyncio.Future[EpochEnd]) -> None:
        self._endings.append(ending)
        if len(self._endings) == len(self._roles):
            self._linking = asyncio.create_task(self._start())
        await self._open.wait()

    async def _start(self) -> None:
        await self._links.linked(self._roles)
        if any(ending.done() for ending in self._endings):
            self._end_all("the call was not run, as a role formed again while it waited")
        else:
            self._started = True
        self._open.set()

    def _end_all(self, why: str) -> None:
        for side in self._sides:
            if not (pending := side.queued or side.answer).done():
                pending.set_result(CallResult(ResultKind.UNAVAILABLE, why))

    def _side_ended(self, answer: asyncio.Future[CallResult]) -> None:
        if not answer.cancelled() and answer.result().kind is ResultKind.DONE:
            return
        what = "interrupted" if self._started else "not run"
        self._end_all(f"the call was {what}, as another side of it failed")
        if self._linking:
            self._linking.cancel()
        self._open.set()
        if self._started:
            self._started = False
            self._links.unlink(self._roles)


def _pass_on(answer: asyncio.Future[CallResult], queued: asyncio.Future[CallResult]) -> None:
    if not answer.done():
        answer.set_result(queued.result())
