"""Holds the function that a client has given to `on_formed`, and says when it must run again.

It is kept here, and not on the ranks, so it outlives their processes. Each run is an ordinary call.
One that fails is not repeated: its failure may make the role form again, and so on for ever.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace

from kubecollective_worker.contracts.builtin_calls import BuiltinCall
from kubecollective_worker.contracts.calls import Call, CallResult, ResultKind
from kubecollective_worker.sequencing import losses
from kubecollective_worker.sequencing.interface import EpochEnd

logger = logging.getLogger(__name__)

#: How a call ends when its epoch does, which need not be the function's fault.
_CUT_SHORT = (ResultKind.REFORMED, ResultKind.UNAVAILABLE)


class Unattended:
    """The listener of a run that no client waits for. Its output is in the ranks' logs."""

    def started(self, epoch: int) -> None:
        return

    def printed(self, rank: int, data: bytes) -> None:
        return


class OnFormed:
    """One role's function. The sequencer shows it each call, and it picks out its own."""

    def __init__(self, wake: Callable[[], None]) -> None:
        """`wake` is called when the epoch in which the function last ran is over."""
        self._wake = wake
        self._call: Call | None = None
        #: The epoch of the latest run, and its end.
        self._epoch = 0
        self._epoch_end: asyncio.Future[EpochEnd] | None = None
        #: The result of the run that is under way, and whether a client waits for it.
        self._running: asyncio.Future[CallResult] | None = None
        self._attended = False
        self._was_cut_short = False
        #: How the function has failed, until a caller has been told.
        self._failure: CallResult | None = None
        #: The version of Python that its exception is pickled for. Bytecode can crash any other.
        self._failure_python = ""

    @property
    def awaits_formation(self) -> bool:
        return bool(self._call and self._epoch_end and self._epoch_end.done())

    def due(self, epoch: int) -> Call | None:
        """The call to run before any other in this epoch."""
        return self._call if epoch != self._epoch else None

    def submitted(self, call: Call) -> CallResult | None:
        """Interrupt a run that this call makes obsolete. Returns its result if it needs no rank."""
        if call.builtin not in (BuiltinCall.ON_FORMED, BuiltinCall.REMOVE_ON_FORMED):
            return None
        self._failure = None
        if self._running and not self._attended:
            self._running.cancel()
        if call.builtin == BuiltinCall.ON_FORMED:
            return None
        self.remove()
        return CallResult(ResultKind.DONE)

    def remove(self) -> None:
        self._call = None

    def error_for(self, call: Call, refusal: CallResult | None) -> CallResult | None:
        """Why the next call must not run. `refusal` is the error that it would get anyway."""
        failure, self._failure = self._failure, None
        if failure is None or call.builtin == BuiltinCall.ON_FORMED:
            return refusal
        what = "function given to on_formed has failed, and has been removed"
        if refusal:
            return losses.with_note(refusal, f"The {what}: {failure.message}\n{failure.traceback}")
        message = f"this call was not run, because the {what}: {failure.message}"
        values = failure.values if call.caller_python == self._failure_python else ()
        return replace(failure, kind=ResultKind.RAISED, message=message, values=values)

    def begin(
        self,
        call: Call,
        result: asyncio.Future[CallResult],
        epoch: int,
        epoch_end: asyncio.Future[EpochEnd],
    ) -> None:
        """A call is about to run. If it gives a function, that replaces the earlier one."""
        if call.builtin != BuiltinCall.ON_FORMED:
            return
        self._attended = call is not self._call
        if self._attended:
            self._call = replace(call, seen_epoch=None)
        if epoch != self._epoch:
            epoch_end.add_done_callback(lambda _: self._wake())
        self._running, self._epoch, self._epoch_end = result, epoch, epoch_end

    def end(self) -> None:
        """The call has ended. A run that was cut short gets one more try, in the next epoch."""
        running, self._running = self._running, None
        if running is None:
            return
        result = running.result() if running.done() and not running.cancelled() else None
        if result and result.kind is ResultKind.DONE:
            self._was_cut_short = False
        elif result is None or self._attended:
            self.remove()
        elif result.kind in _CUT_SHORT and not self._was_cut_short:
            self._was_cut_short = True
        else:
            if result.kind is ResultKind.TIMED_OUT:
                result = replace(result, message=f"it timed out: {result.message}")
            logger.warning("The function given to on_formed has failed: %s", result.message)
            self._failure = result
            self._failure_python = self._call.caller_python if self._call else ""
            self.remove()
