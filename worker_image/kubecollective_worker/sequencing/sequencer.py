"""Runs all calls to one role in a single order.

Collectives pair up by order alone. If two callers reached two ranks in different orders, each
all-reduce would be matched with the other's and give a plausible wrong sum. So one call runs at a
time, the next waits until the ranks are known to be in step, and none is ever retried.
"""

from __future__ import annotations

import asyncio
import logging
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from kubecollective_worker.contracts.calls import Call, CallResult, LinkUse, Request, ResultKind
from kubecollective_worker.contracts.errors import RoleUnavailable
from kubecollective_worker.contracts.limits import MAX_RESULT_BYTES, queue_refusal
from kubecollective_worker.contracts.ranks import name_ranks
from kubecollective_worker.sequencing import losses, pairing, policy
from kubecollective_worker.sequencing.execution import CallExecution, CallTimeouts
from kubecollective_worker.sequencing.interface import EpochEnd, Formation, Ranks
from kubecollective_worker.sequencing.on_formed import OnFormed, Unattended
from kubecollective_worker.sequencing.output import OutputMerger

logger = logging.getLogger(__name__)


class Together(Protocol):
    """The multi-role call of which a call is one part."""

    async def gate(self, epoch_end: asyncio.Future[EpochEnd]) -> None:
        """Delay the part at the front of its queue, until it may start or has a result.

        `epoch_end` is the end of the epoch in which it would run.
        """

    def check_links(self, uses: Sequence[LinkUse]) -> pairing.Unpaired | None:
        """Take what the part has begun on links. The last part to return is told the verdict."""


class Listener(Protocol):
    """Callbacks for a call's start and output. Neither may block."""

    def started(self, epoch: int) -> None: ...

    def printed(self, rank: int, data: bytes) -> None: ...


@dataclass(eq=False)
class _SubmittedCall:
    """A queued or running call, with the future for its result."""

    call: Call
    listener: Listener
    future: asyncio.Future[CallResult]
    together: Together | None = None
    execution: CallExecution | None = None

    def set_result(self, result: CallResult) -> None:
        if not self.future.done():
            self.future.set_result(result)

    def printed(self, rank: int, data: bytes) -> None:
        if not self.future.done():
            self.listener.printed(rank, data)


class Sequencer:
    """A role's call queue. Use it from one event loop. It runs a task only while it has calls."""

    def __init__(
        self,
        ranks: Ranks,
        timeouts: CallTimeouts | None = None,
        on_idle: Callable[[], None] = lambda: None,
    ) -> None:
        self.ranks, self._on_idle = ranks, on_idle
        self._timeouts = timeouts or CallTimeouts()
        #: An ordered set.
        self._queue: dict[_SubmittedCall, None] = {}
        self._queued_bytes = 0
        self._worker: asyncio.Task[None] | None = None
        self._idle_since = 0.0
        #: The listener of the call that holds the ranks, also while it is cleaned up.
        self.running: Listener | None = None
        self._cached_epoch_end: tuple[int, asyncio.Future[EpochEnd]] | None = None
        #: The epoch and code digests of the last call, if it succeeded and all ranks hold its code.
        self._loaded_code: tuple[int, frozenset[str]] | None = None
        #: The epoch in which a call has left a model inside its step, until all ranks reset theirs.
        self._mid_step_epoch: int | None = None
        self._on_formed = OnFormed(self._start_worker)

    def submit(
        self, call: Call, listener: Listener, together: Together | None = None
    ) -> asyncio.Future[CallResult]:
        """Queue a call. Cancelling the future withdraws it, or interrupts it if it has begun."""
        loop = asyncio.get_running_loop()
        entry = _SubmittedCall(call, listener, loop.create_future(), together)
        size = self._queued_bytes + call.size
        if reason := policy.refusal_reason(call) or queue_refusal(len(self._queue) + 1, size):
            entry.set_result(CallResult(ResultKind.REFUSED, reason))
            return entry.future
        if result := self._on_formed.submitted(call):
            entry.set_result(result)
            return entry.future
        self._queue[entry] = None
        self._queued_bytes = size
        entry.future.add_done_callback(lambda _: self._dequeue(entry))
        self._start_timer(entry)
        self._start_worker()
        return entry.future

    def last_call(self) -> float:
        """The event loop time at which it last had a call: now, if it has one."""
        busy = self._worker is not None and not self._worker.done()
        return asyncio.get_running_loop().time() if busy else self._idle_since

    def _start_timer(self, entry: _SubmittedCall) -> None:
        if entry.call.timeout is not None:
            timer = asyncio.get_running_loop().call_later(entry.call.timeout, self._time_out, entry)
            entry.future.add_done_callback(lambda _: timer.cancel())

    def _start_worker(self) -> None:
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._run_queue())

    def _dequeue(self, entry: _SubmittedCall) -> None:
        if entry in self._queue:
            del self._queue[entry]
            self._queued_bytes -= entry.call.size

    def _time_out(self, entry: _SubmittedCall) -> None:
        if entry.execution:
            entry.execution.report_error()
            late = entry.execution.unfinished_ranks()
            why = f"{name_ranks(late)} had not finished" if late else "it had just ended"
            why += f"\n{losses.UNDECIDED}"
        elif self.running:
            why = "it was not run, because another call held the ranks"
        else:
            why = "it was not run, because the group was not ready"
        entry.set_result(CallResult(ResultKind.TIMED_OUT, why))

    async def _run_queue(self) -> None:
        while self._queue or self._on_formed.awaits_formation:
            try:
                formation = await self.ranks.formed()
            except RoleUnavailable as error:
                self._on_formed.remove()
                for entry in list(self._queue):
                    self._dequeue(entry)
                    entry.set_result(CallResult(ResultKind.UNAVAILABLE, str(error)))
                continue
            if call := self._on_formed.due(formation.epoch):
                entry = _SubmittedCall(call, Unattended(), asyncio.Future())
                self._start_timer(entry)
                await self._run_call(entry, formation)
            elif self._queue:
                await self._run_call(next(iter(self._queue)), formation)
        self._idle_since = asyncio.get_running_loop().time()
        self._on_idle()

    async def _run_call(self, entry: _SubmittedCall, formation: Formation) -> None:
        self._dequeue(entry)
        refusal = policy.check_formation(entry.call, formation)
        if result := self._on_formed.error_for(entry.call, refusal):
            entry.set_result(result)
        if entry.together and not entry.future.done():
            await entry.together.gate(self._epoch_end(formation.epoch))
        if entry.future.done():
            return
        self.running = entry.listener
        epoch = formation.epoch
        self._on_formed.begin(entry.call, entry.future, epoch, self._epoch_end(epoch))
        try:
            await self._execute(entry, formation)
        except Exception as error:
            logger.exception("A call failed in the sequencer")
            problem = f"the call failed in the sequencer: {error!r}"
            result = CallResult(ResultKind.UNAVAILABLE, problem)
            entry.set_result(losses.with_note(result, losses.of_epoch(None, "")))
            self.ranks.abandon(formation.epoch, problem)
        finally:
            self.running = None
            entry.execution = None
            self._on_formed.end()

    async def _execute(self, entry: _SubmittedCall, formation: Formation) -> None:
        call = entry.call
        called_ranks = range(formation.world_size) if call.rank is None else [call.rank]
        code = (formation.epoch, frozenset(call.code))
        loaded, self._loaded_code = self._loaded_code == code, None
        request = Request(
            call.payload,
            code[1],
            {} if loaded else call.code,
            MAX_RESULT_BYTES // len(called_ranks),
            builtin=call.builtin,
            call_id=call.multi_role_id or secrets.token_hex(8),
            caller_python=call.caller_python,
            reset_models=call.rank is None and self._mid_step_epoch == formation.epoch,
        )
        entry.listener.started(formation.epoch)
        entry.execution = CallExecution(
            self.ranks,
            formation,
            self._epoch_end(formation.epoch),
            called_ranks,
            entry.future,
            OutputMerger(entry.printed),
            # The other parts must learn of an error at once, or their own would come first.
            replace(self._timeouts, losses=0) if entry.together else self._timeouts,
            entry.together.check_links if entry.together else pairing.on_links,
        )
        if await entry.execution.run(request, call.unwind_seconds) and (
            loaded or call.rank is None
        ):
            self._loaded_code = code
        if entry.execution.left_mid_step():
            self._mid_step_epoch = formation.epoch
        elif request.reset_models and entry.execution.began_everywhere():
            self._mid_step_epoch = None

    def _epoch_end(self, epoch: int) -> asyncio.Future[EpochEnd]:
        if self._cached_epoch_end is None or self._cached_epoch_end[0] != epoch:
            self._cached_epoch_end = (epoch, asyncio.ensure_future(self.ranks.ended(epoch)))
        return self._cached_epoch_end[1]
