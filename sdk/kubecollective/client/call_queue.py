"""The queue of one client's calls to one role. They run one at a time, in submission order.

The queue also remembers the epoch whose rank state the caller has seen. That is how the loss of
that state is reported exactly once, as `GroupReformed`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from typing import Any, Protocol

from kubecollective.client import packing
from kubecollective.client.output import LineBuffer, Output
from kubecollective.client.stops import CallFuture, Stops
from kubecollective.errors import CallRefused, Error
from kubecollective_worker.contracts.calls import PYTHON, Call, CallResult, ResultKind
from kubecollective_worker.contracts.limits import queue_refusal
from kubecollective_worker.pickling.ray_references import References


class PendingCall:
    """A queued call, with its deadline, output callback and cancellation."""

    def __init__(self, call: Call, output: Output | None) -> None:
        self.size = call.size
        self.repack = call.repack
        self.references: References = call.references or References()
        self.lines = LineBuffer(output)
        self.cancelled = False
        self.stops = Stops()
        #: The epoch in which the call started to run, if the transport reports it.
        self.epoch: int | None = None
        #: Set when the call is first in the queue, or is cancelled.
        self.may_start = threading.Event()
        self._deadline = None if call.timeout is None else time.monotonic() + call.timeout
        self._abort: Callable[[], None] | None = None
        self._lock = threading.Lock()

    def seconds_left(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - time.monotonic(), 0)

    def cancel(self) -> None:
        with self._lock:
            self.cancelled = True
            if self._abort:
                self._abort()
        self.may_start.set()

    @contextlib.contextmanager
    def abort_on_cancel(self, abort: Callable[[], None]) -> Iterator[None]:
        """Within this block, `cancel` calls `abort`, from any thread."""
        with self._lock:
            self._abort = abort
            if self.cancelled:
                abort()
        try:
            yield
        finally:
            with self._lock:
                self._abort = None


class Transport(Protocol):
    """Sends one call at a time to a role's sequencer, and returns its result."""

    #: The ranks' version of Python, or "" while that is not known.
    python: str

    def exchange(self, call: Call, pending: PendingCall) -> CallResult:
        """Send the call once, with `pending.seconds_left()` as its timeout.

        If this raises, as on Ctrl-C, it must also cancel the call on the ranks.
        """

    def close(self) -> None:
        """Close the connection. The next `exchange` opens a new one."""


class CallQueue:
    """Runs calls through a transport one at a time, for any number of threads."""

    def __init__(self, transport: Transport, epoch: int | None, output: Output | None) -> None:
        self._transport = transport
        self._output = output
        #: The epoch whose state the caller has seen. If None, the next call's epoch is taken.
        self._seen_epoch = epoch
        self._lock = threading.Lock()
        #: An ordered set. Only the first call may use the transport.
        self._pending: dict[PendingCall, None] = {}
        self._queued_bytes = 0
        self._pid = os.getpid()

    @property
    def python(self) -> str:
        return self._transport.python

    def run(self, call: Call, output: Output | None = None) -> Any:
        """Run the call, and return its result. `output` takes the place of the queue's own."""
        pending = PendingCall(call, output or self._output)
        try:
            self._enqueue(pending)
            result = self._send_when_first(pending, call)
        finally:
            self._dequeue(pending)
        return packing.unpack(call, result)

    def submit(self, call: Call) -> CallFuture[Any]:
        """Queue the call, and return a future for its result.

        The future stays pending while the call runs, so that `cancel` can still interrupt it.
        """
        if self.python == PYTHON:
            call = dataclasses.replace(call, repack=None)
        call = packing.repacked_now(call)
        pending = PendingCall(call, self._output)
        future: CallFuture[Any] = CallFuture(pending.stops)

        def on_done(_: Future[Any]) -> None:
            if future.cancelled():
                pending.cancel()
                future.set_running_or_notify_cancel()

        def work() -> None:
            with contextlib.suppress(InvalidStateError):  # It was cancelled meanwhile.
                try:
                    try:
                        result = self._send_when_first(pending, call)
                    finally:
                        self._dequeue(pending)
                    value = packing.unpack(call, result)
                except (Error, TimeoutError) as error:
                    # These frames tell the caller nothing, and would keep the call's arguments.
                    future.set_exception(error.with_traceback(None))
                except Exception as error:
                    future.set_exception(error)
                else:
                    future.set_result(value)

        future.add_done_callback(on_done)
        try:
            self._enqueue(pending)
            threading.Thread(target=work, name="kubecollective-call", daemon=True).start()
        except BaseException:
            pending.cancel()
            self._dequeue(pending)
            raise
        return future

    def accept_epoch(self, epoch: int) -> None:
        """Record that the caller knows that the state from before this epoch is lost."""
        with self._lock:
            self._seen_epoch = epoch

    def close(self) -> None:
        """Cancel all calls, and close the connection."""
        with self._lock:
            for pending in self._pending:
                pending.cancel()
            if not self._pending:
                self._transport.close()

    def _enqueue(self, pending: PendingCall) -> None:
        if os.getpid() != self._pid:
            raise Error("this handle belongs to the process that forked this one: connect again")
        with self._lock:
            if reason := queue_refusal(len(self._pending) + 1, self._queued_bytes + pending.size):
                raise CallRefused(reason)
            self._pending[pending] = None
            self._queued_bytes += pending.size
            next(iter(self._pending)).may_start.set()

    def _dequeue(self, pending: PendingCall) -> None:
        pending.references.clear()
        pending.repack = None
        with self._lock:
            if pending in self._pending:
                del self._pending[pending]
                self._queued_bytes -= pending.size
            if self._pending:
                next(iter(self._pending)).may_start.set()

    def _send_when_first(self, pending: PendingCall, call: Call) -> CallResult:
        if not pending.may_start.wait(pending.seconds_left()):
            return CallResult(
                ResultKind.TIMED_OUT, "it was not run, because an earlier call had not ended"
            )
        if pending.cancelled:
            return CallResult(
                ResultKind.UNAVAILABLE, "the call was not run, because the client was closed"
            )
        seen = self._seen_epoch
        result = None
        try:
            sent = dataclasses.replace(call, seen_epoch=seen, repack=None, references=None)
            with pending.references.shared():
                result = self._transport.exchange(sent, pending)
        finally:
            with self._lock:
                # Keep the epoch that a reset has set meanwhile. Nobody reads a cancelled call's
                # result, so the next call has to report the lost state again.
                if self._seen_epoch == seen:
                    if result and result.kind is ResultKind.REFORMED and not pending.cancelled:
                        self._seen_epoch = None
                    elif seen is None:
                        self._seen_epoch = pending.epoch
        pending.lines.finish()
        return result
