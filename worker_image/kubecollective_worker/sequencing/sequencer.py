"""Puts all calls to one role in one order.

Collectives pair up by order alone. If two callers reached two ranks in different orders, each
all-reduce would be matched with the other's and give a plausible wrong sum. So one call is in
flight at a time, the next waits until the ranks are known to be in step, and none is ever retried.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from kubecollective_worker.contracts.calls import Call, CallResult, Request, ResultKind
from kubecollective_worker.contracts.errors import RoleUnavailable
from kubecollective_worker.contracts.limits import MAX_RESULT_BYTES, queue_refusal
from kubecollective_worker.contracts.ranks import name_ranks
from kubecollective_worker.sequencing import policy
from kubecollective_worker.sequencing.execution import CallExecution, CallTimeouts
from kubecollective_worker.sequencing.interface import EpochEnd, Formation, Ranks
from kubecollective_worker.sequencing.output import OutputMerger

logger = logging.getLogger(__name__)

#: Awaited when a call is next and free to run. It returns when the call may start, or is answered.
#: It is given the end of the epoch in which the call would run.
Gate = Callable[[asyncio.Future[EpochEnd]], Awaitable[None]]


class Listener(Protocol):
    """Hears of a call's progress. Neither method may block."""

    def started(self, epoch: int) -> None: ...

    def printed(self, rank: int, data: bytes) -> None: ...


@dataclass(eq=False)
class _Entry:
    call: Call
    listener: Listener
    answer: asyncio.Future[CallResult]
    gate: Gate | None = None
    flight: CallExecution | None = None

    def give(self, verdict: CallResult) -> None:
        if not self.answer.done():
            self.answer.set_result(verdict)

    def printed(self, rank: int, data: bytes) -> None:
        if not self.answer.done():
            self.listener.printed(rank, data)


class Sequencer:
    """Lives in one event loop. It has a task of its own only while it has calls."""

    def __init__(self, ranks: Ranks, timing: CallTimeouts | None = None) -> None:
        self.ranks = ranks
        self._timing = timing or CallTimeouts()
        #: An ordered set.
        self._queue: dict[_Entry, None] = {}
        self._queued_bytes = 0
        self._worker: asyncio.Task[None] | None = None
        self._drained = 0.0
        self._flying = False
        self._ending: tuple[int, asyncio.Future[EpochEnd]] | None = None
        #: The epoch and the code of the last call, if it went well on all ranks.
        self._loaded: tuple[int, frozenset[str]] | None = None

    def submit(
        self, call: Call, listener: Listener, gate: Gate | None = None
    ) -> asyncio.Future[CallResult]:
        """Queue a call. Cancelling the future withdraws it, or interrupts it if it has begun."""
        loop = asyncio.get_running_loop()
        entry = _Entry(call, listener, loop.create_future(), gate)
        size = self._queued_bytes + call.size
        if reason := policy.refusal(call) or queue_refusal(len(self._queue) + 1, size):
            entry.give(CallResult(ResultKind.REFUSED, reason))
            return entry.answer
        self._queue[entry] = None
        self._queued_bytes = size
        entry.answer.add_done_callback(lambda _: self._dequeue(entry))
        if call.timeout is not None:
            timer = loop.call_later(call.timeout, self._time_out, entry)
            entry.answer.add_done_callback(lambda _: timer.cancel())
        if self._worker is None or self._worker.done():
            self._worker = loop.create_task(self._drain())
        return entry.answer

    def last_call(self) -> float:
        """When it last had a call, by the event loop's clock."""
        busy = self._worker is not None and not self._worker.done()
        return asyncio.get_running_loop().time() if busy else self._drained

    def _dequeue(self, entry: _Entry) -> None:
        if entry in self._queue:
            del self._queue[entry]
            self._queued_bytes -= entry.call.size

    def _time_out(self, entry: _Entry) -> None:
        if entry.flight:
            late = entry.flight.unfinished()
            why = f"{name_ranks(late)} had not finished" if late else "it had just ended"
        elif self._flying:
            why = "it was not run, because another call held the ranks"
        else:
            why = "it was not run, because the group was not ready"
        entry.give(CallResult(ResultKind.TIMED_OUT, why))

    async def _drain(self) -> None:
        while self._queue:
            try:
                formation = await self.ranks.formed()
            except RoleUnavailable as error:
                for entry in list(self._queue):
                    self._dequeue(entry)
                    entry.give(CallResult(ResultKind.UNAVAILABLE, str(error)))
                continue
            if self._queue:
                await self._serve(next(iter(self._queue)), formation)
        self._drained = asyncio.get_running_loop().time()

    async def _serve(self, entry: _Entry, formation: Formation) -> None:
        self._dequeue(entry)
        if verdict := policy.objection(entry.call, formation):
            entry.give(verdict)
        if entry.gate and not entry.answer.done():
            await entry.gate(self._ended(formation.epoch))
        if entry.answer.done():
            return
        self._flying = True
        try:
            await self._fly(entry, formation)
        except Exception as error:
            logger.exception("A call failed in the sequencer")
            entry.give(
                CallResult(ResultKind.UNAVAILABLE, f"the call failed in the sequencer: {error!r}")
            )
            self.ranks.abandon(formation.epoch)
        finally:
            self._flying = False
            entry.flight = None

    async def _fly(self, entry: _Entry, formation: Formation) -> None:
        call = entry.call
        called = range(formation.world_size) if call.rank is None else [call.rank]
        code = (formation.epoch, frozenset(call.code))
        loaded, self._loaded = self._loaded == code, None
        request = Request(
            call.payload,
            code[1],
            {} if loaded else call.code,
            MAX_RESULT_BYTES // len(called),
            builtin=call.builtin,
        )
        entry.listener.started(formation.epoch)
        entry.flight = CallExecution(
            self.ranks,
            formation,
            self._ended(formation.epoch),
            called,
            entry.answer,
            OutputMerger(entry.printed),
            self._timing,
        )
        if await entry.flight.fly(request, call.unwind_seconds) and (loaded or call.rank is None):
            self._loaded = code

    def _ended(self, epoch: int) -> asyncio.Future[EpochEnd]:
        if self._ending is None or self._ending[0] != epoch:
            self._ending = (epoch, asyncio.ensure_future(self.ranks.ended(epoch)))
        return self._ending[1]
