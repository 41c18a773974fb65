"""Interrupts a step on whichever thread the actor runs it.

A group's own ranks work on the main thread, where a signal does it. A threaded or async actor does
not, so the exception is planted in the thread. That ends Python code at once, but a sleep or a
blocking read only on the main thread.
"""

from __future__ import annotations

import ctypes
import signal
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from kubecollective_worker.contracts.errors import Interrupted

T = TypeVar("T")

_SIGNAL = signal.SIGRTMIN + 11


class Work:
    """One step. Any thread may interrupt it, before or while it runs, and only the first counts."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread: int | None = None
        self._interrupted = False

    def run(self, step: Callable[[], T]) -> T:
        """`Interrupted` is raised within this method or not at all."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(_SIGNAL, _take_planted_exception)
        try:
            with self._lock:
                if self._interrupted:
                    raise Interrupted
                self._thread = threading.get_ident()
            return step()
        finally:
            with self._lock:
                self._thread = None
            _take_planted_exception()

    def interrupt(self) -> None:
        with self._lock:
            if self._thread is not None and not self._interrupted:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(self._thread), ctypes.py_object(Interrupted)
                )
                if self._thread == threading.main_thread().ident:
                    signal.pthread_kill(self._thread, _SIGNAL)
            self._interrupted = True


def _take_planted_exception(*_: Any) -> None:
    """Python looks for one on entering any function."""
