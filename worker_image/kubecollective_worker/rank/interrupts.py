"""Ends what a rank's main thread is doing, at another thread's word.

It uses a signal, so a sleep or a blocking read ends too. Each piece of work has an epoch and a
number, so a late word never hits the work that came after.
"""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator

from kubecollective_worker.contracts.errors import Interrupted

_SIGNAL = signal.SIGRTMIN + 10


class Interrupts:
    def __init__(self) -> None:
        self.ended_epoch = 0
        self._ended_call = 0
        self._work: tuple[int, float] | None = None
        signal.signal(_SIGNAL, lambda *_: self._raise_if_ended())

    @contextlib.contextmanager
    def allowed(self, epoch: int, call: float = float("inf")) -> Iterator[None]:
        """Let `Interrupted` be raised in this block, once, so that clean-up code can run."""
        self._work = (epoch, call)
        try:
            self._raise_if_ended()
            yield
        finally:
            self._work = None

    def end(self, epoch: int = 0, call: int = 0) -> None:
        """Interrupt the work of this epoch or call, and of all before it."""
        self.ended_epoch = max(self.ended_epoch, epoch)
        self._ended_call = max(self._ended_call, call)
        if self._work:
            signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)

    def _raise_if_ended(self) -> None:
        if self._work and (self._work[0] <= self.ended_epoch or self._work[1] <= self._ended_call):
            self._work = None
            raise Interrupted
