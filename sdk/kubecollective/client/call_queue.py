"""One client's calls to one role. They take turns, in the order in which they were made.

The lane also remembers the epoch whose state its user has seen, which is how a loss of that state
is reported exactly once.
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
from kubecollective.client.output import Lines, Output
from kubecollective.errors import CallRefused, Error
from kubecollective_worker.contracts.calls import Call, CallResult, ResultKind
from kubecollective_worker.contracts.limits import queue_refusal


class PendingCall:
    """One call's place in a lane, and the ears and the stop button of whoever made it."""

    def __init__(self, call: Call, output: Output | None) -> None:
        self.size = call.size
        self.lines = Lines(output)
        self.cancelled = False
        #: The epoch in which the call began to run, if the transport was told.
        self.epoch: int | None = None
        self.due = threading.Event()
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
        self.due.set()

    @contextlib.contextmanager
    def aborted_by(self, abort: Callable[[], None]) -> Iterator[None]:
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
    """Carries one call at a time to a sequencer."""

    def exchange(self, call: Call, pending: PendingCall) -> CallResult:
        """Send the call once, with `turn.seconds_left()` as its timeout. If this raises, as on
        Ctrl-C, the call must be withdrawn."""

    def close(self) -> None:
        """Let go of the connection. The next exchange makes another."""


class CallQueue:
    def __init__(self, transport: Transport, epoch: int | None, output: Output | None) -> None:
        self._transport = transport
        self._output = output
        #: None until the next call begins.
        self._seen_epoch = epoch
        self._lock = threading.Lock()
        #: An ordered set. The first has the transport.
        self._pending: dict[PendingCall, None] = {}
        self._size = 0
        self._process = os.getpid()

    def run(self, call: Call) -> Any:
        pending = PendingCall(call, self._output)
        try:
            self._join(pending)
            verdict = self._take(pending, call)
        finally:
            self._leave(pending)
        return packing.unpack(call, verdict)

    def submit(self, call: Call) -> Future[Any]:
        """The future stays pending while the call runs, so that `cancel` can still interrupt it."""
        pending = PendingCall(call, self._output)
        future: Future[Any] = Future()

        def on_done(_: Future[Any]) -> None:
            if future.cancelled():
                pending.cancel()
                future.set_running_or_notify_cancel()

        def work() -> None:
            with contextlib.suppress(InvalidStateError):  # It was cancelled meanwhile.
                try:
                    try:
                        verdict = self._take(pending, call)
                    finally:
                        self._leave(pending)
                    result = packing.unpack(call, verdict)
                except Exception as error:
                    future.set_exception(error)
                else:
                    future.set_result(result)

        future.add_done_callback(on_done)
        try:
            self._join(pending)
            threading.Thread(target=work, name="kubecollective-call", daemon=True).start()
        except BaseException:
            pending.cancel()
            self._leave(pending)
            raise
        return future

    def accept_epoch(self, epoch: int) -> None:
        """The user knows that the state from before this epoch is gone."""
        with self._lock:
            self._seen_epoch = epoch

    def close(self) -> None:
        """Cancel all calls, and let go of the connection."""
        with self._lock:
            for pending in self._pending:
                pending.cancel()
            if not self._pending:
                self._transport.close()

    def _join(self, pending: PendingCall) -> None:
        if os.getpid() != self._process:
            raise Error("this handle belongs to the process that forked this one: connect again")
        with self._lock:
            if reason := queue_refusal(len(self._pending) + 1, self._size + pending.size):
                raise CallRefused(reason)
            self._pending[pending] = None
            self._size += pending.size
            next(iter(self._pending)).due.set()

    def _leave(self, pending: PendingCall) -> None:
        with self._lock:
            if pending in self._pending:
                del self._pending[pending]
                self._size -= pending.size
            if self._pending:
                next(iter(self._pending)).due.set()

    def _take(self, pending: PendingCall, call: Call) -> CallResult:
        if not pending.due.wait(pending.seconds_left()):
            return CallResult(
                ResultKind.TIMED_OUT, "it was not run, because an earlier call had not ended"
            )
        if pending.cancelled:
            return CallResult(
                ResultKind.UNAVAILABLE, "the call was not run, because the client was closed"
            )
        seen = self._seen_epoch
        verdict = None
        try:
            verdict = self._transport.exchange(dataclasses.replace(call, seen_epoch=seen), pending)
        finally:
            with self._lock:
                # Not if a reset came between, nor if nobody is left to hear the news.
                if self._seen_epoch == seen:
                    if verdict and verdict.kind is ResultKind.REFORMED and not pending.cancelled:
                        self._seen_epoch = None
                    elif seen is None:
                        self._seen_epoch = pending.epoch
        pending.lines.finish()
        return verdict
