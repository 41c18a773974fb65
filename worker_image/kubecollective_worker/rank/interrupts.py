"""Raises `Interrupted` in the thread that runs a rank's work, when another thread asks for it.

The main thread gets a signal, which also ends a sleep or a blocking read. Other threads, as in a
threaded or async actor, can take no signal. The exception is set on them, which ends Python code at
once, but lets a sleep run to its end.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NamedTuple, TypeVar

from kubecollective_worker.contracts.errors import Interrupted
from kubecollective_worker.rank import clean_up

T = TypeVar("T")

_SIGNAL = signal.SIGRTMIN + 10
#: A signal that comes just before a sleep begins does not end it, so until its handler has run,
#: it is sent again after each of these pauses.
_SIGNAL_PAUSES = (0.05, 0.2, 1.0)

_thread_state = threading.local()


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """On the main thread, an interrupt waits for this block, and a moment for the call to end too.

    It is for an exchange that ends by itself, and in step, when one of its process groups does.
    It cannot be nested.
    """
    _thread_state.deferred_until = math.inf
    try:
        yield
    finally:
        _thread_state.deferred_until = time.monotonic() + clean_up.SECONDS


class _RunningWork(NamedTuple):
    epoch: int
    call: float
    thread: int


class Interrupts:
    """Work is named by its epoch and call number, so a late request never hits later work."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ended_epoch = self._ended_call = 0
        self._running: _RunningWork | None = None
        self._interrupted: _RunningWork | None = None
        #: The work that was sent a signal whose handler has not run yet.
        self._signalled: _RunningWork | None = None
        #: When the signal's handler first ran for it.
        self._first_handled: float | None = None

    def run(self, work: Callable[[], T], epoch: int, call: float = math.inf) -> T:
        """Run `work`. `Interrupted` is raised at most once, so clean-up code can run.

        It is raised within this method or not at all.
        """
        if threading.current_thread() is threading.main_thread():
            signal.signal(_SIGNAL, self._on_signal)
        try:
            with self._lock:
                if self.has_ended(epoch, call):
                    raise Interrupted
                self._running = _RunningWork(epoch, call, threading.get_ident())
            return work()
        finally:
            with self._lock:
                self._running = None
            _raise_pending_exception()

    def end(self, epoch: int = 0, call: int = 0) -> None:
        """Interrupt the work of this epoch or call and of all before it, now or when it starts."""
        with self._lock:
            self._ended_epoch = max(self._ended_epoch, epoch)
            self._ended_call = max(self._ended_call, call)
            running = self._running
            if not running or running is self._interrupted:
                return
            if self.has_ended(running.epoch, running.call):
                self._interrupted = running
                self._interrupt(running)

    def has_ended(self, epoch: int, call: float = math.inf) -> bool:
        return epoch <= self._ended_epoch or call <= self._ended_call

    def _interrupt(self, running: _RunningWork) -> None:
        if running.thread == threading.main_thread().ident:
            self._signalled, self._first_handled = running, None
            signal.pthread_kill(running.thread, _SIGNAL)
            threading.Thread(target=self._repeat_signal, args=(running,), daemon=True).start()
        else:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(running.thread), ctypes.py_object(Interrupted)
            )

    def _repeat_signal(self, running: _RunningWork) -> None:
        for pause in _SIGNAL_PAUSES:
            time.sleep(pause)
            if self._signalled is not running:
                return
            signal.pthread_kill(running.thread, _SIGNAL)

    def _on_signal(self, _: int, frame: FrameType | None) -> None:
        signalled, self._signalled = self._signalled, None
        if not signalled or signalled is not self._running:
            return
        if time.monotonic() > getattr(_thread_state, "deferred_until", 0.0):
            self._first_handled = first = self._first_handled or time.monotonic()
            if time.monotonic() > first + clean_up.SECONDS or not clean_up.is_under_way(frame):
                raise Interrupted
        self._signalled = signalled
        _thread.start_new_thread(self._repeat_signal, (signalled,))  # `threading` takes locks.


def _raise_pending_exception() -> None:
    """Python raises a thread's pending exception on entering any function, so this is empty."""
