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
from kubecollective_worker.calls.limits import queue_refusal
from kubecollective_worker.calls.messages import Call, Kind, Verdict


class Turn:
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

    def exchange(self, call: Call, turn: Turn) -> Verdict:
        """Send the call once, with `turn.seconds_left()` as its timeout. If this raises, as on
        Ctrl-C, the call must be withdrawn."""

    def close(self) -> None:
        """Let go of the connection. The next exchange makes another."""


class Lane:
    def __init__(self, transport: Transport, epoch: int | None, output: Output | None) -> None:
        self._transport = transport
        self._output = output
        #: None until the next call begins.
        self._seen_epoch = epoch
        self._lock = threading.Lock()
        #: An ordered set. The first has the transport.
        self._turns: dict[Turn, None] = {}
        self._size = 0
        self._process = os.getpid()

    def run(self, call: Call) -> Any:
        turn = Turn(call, self._output)
        try:
            self._join(turn)
            verdict = self._take(turn, call)
        finally:
            self._leave(turn)
        return packing.unpack(call, verdict)

    def submit(self, call: Call) -> Future[Any]:
        """The future stays pending while the call runs, so that `cancel` can still interrupt it."""
        turn = Turn(call, self._output)
        future: Future[Any] = Future()

        def on_done(_: Future[Any]) -> None:
            if future.cancelled():
                turn.cancel()
                future.set_running_or_notify_cancel()

        def work() -> None:
            with contextlib.suppress(InvalidStateError):  # It was cancelled meanwhile.
                try:
                    try:
                        verdict = self._take(turn, call)
                    finally:
                        self._leave(turn)
                    result = packing.unpack(call, verdict)
                except Exception as error:
                    future.set_exception(error)
                else:
                    future.set_result(result)

        future.add_done_callback(on_done)
        try:
            self._join(turn)
            threading.Thread(target=work, name="kubecollective-call", daemon=True).start()
        except BaseException:
            turn.cancel()
            self._leave(turn)
            raise
        return future

    def accept_epoch(self, epoch: int) -> None:
        """The user knows that the state from before this epoch is gone."""
        with self._lock:
            self._seen_epoch = epoch

    def close(self) -> None:
        """Cancel all calls, and let go of the connection."""
        with self._lock:
            for turn in self._turns:
                turn.cancel()
            if not self._turns:
                self._transport.close()

    def _join(self, turn: Turn) -> None:
        if os.getpid() != self._process:
            raise Error("this handle belongs to the process that forked this one: connect again")
        with self._lock:
            if reason := queue_refusal(len(self._turns) + 1, self._size + turn.size):
                raise CallRefused(reason)
            self._turns[turn] = None
            self._size += turn.size
            next(iter(self._turns)).due.set()

    def _leave(self, turn: Turn) -> None:
        with self._lock:
            if turn in self._turns:
                del self._turns[turn]
                self._size -= turn.size
            if self._turns:
                next(iter(self._turns)).due.set()

    def _take(self, turn: Turn, call: Call) -> Verdict:
        if not turn.due.wait(turn.seconds_left()):
            return Verdict(Kind.TIMED_OUT, "it was not run, because an earlier call had not ended")
        if turn.cancelled:
            return Verdict(Kind.UNAVAILABLE, "the call was not run, because the client was closed")
        seen = self._seen_epoch
        verdict = None
        try:
            verdict = self._transport.exchange(dataclasses.replace(call, seen_epoch=seen), turn)
        finally:
            with self._lock:
                # Not if a reset came between, nor if nobody is left to hear the news.
                if self._seen_epoch == seen:
                    if verdict and verdict.kind is Kind.REFORMED and not turn.cancelled:
                        self._seen_epoch = None
                    elif seen is None:
                        self._seen_epoch = turn.epoch
        turn.lines.finish()
        return verdict
