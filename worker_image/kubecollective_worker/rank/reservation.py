"""Keeps the formation of an NCCL link apart from the user's work on the same GPU.

Two NCCL communicators deadlock if their kernels reach two GPUs in different orders, and a link is
formed on a thread of its own. So it first reserves the GPU of each of its ranks, which it gets
between calls, or while a call waits for a link. A rank that stays busy refuses. The coordinator
then releases the others, for they may be what the busy one waits for, and tries again later.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

#: How long a link waits for a busy rank, and so how long it may hold up the calls of an idle one.
RESERVE_TIMEOUT_SECONDS = 1.0


class Reservation:
    """A lock on a rank's GPU, held by either the user's code or one link that is forming."""

    def __init__(self, wait_for_gpu: Callable[[], object]) -> None:
        self._wait_for_gpu = wait_for_gpu
        # Taken directly: a Condition's `with` is Python code, in which an interrupt can leak it.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        #: The name and epoch of the link that has the GPU, or is next.
        self._link: tuple[str, int] | None = None
        self._working = False
        self._paused = 0

    def begin_work(self) -> None:
        """Wait until no link has the GPU, and keep links off it until `end_work`."""
        with self._lock:
            self._changed.wait_for(lambda: self._link is None)
            self._working = True

    def end_work(self) -> None:
        with self._lock:
            self._working = False
            self._changed.notify_all()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Let links have the GPU while the user's code waits in this block."""
        self._wait_for_gpu()
        with self._lock:
            self._paused += 1
            self._changed.notify_all()
        try:
            yield
            with self._lock:
                self._changed.wait_for(lambda: self._link is None)
                self._paused -= 1
        except BaseException:
            with self._lock:
                self._paused -= 1
            raise

    def reserve(self, name: str, epoch: int) -> bool:
        """Whether the link has the GPU. Either way, it must `release` it."""

        def claim() -> bool:
            self._link = self._link or (name, epoch)
            return self._link == (name, epoch) and (not self._working or self._paused > 0)

        with self._lock:
            return self._changed.wait_for(claim, RESERVE_TIMEOUT_SECONDS)

    def release(self, name: str, epoch: int) -> None:
        """Give up what this link has reserved, in this epoch or an earlier one."""
        with self._lock:
            if self._link and self._link[0] == name and self._link[1] <= epoch:
                self._link = None
                self._changed.notify_all()
