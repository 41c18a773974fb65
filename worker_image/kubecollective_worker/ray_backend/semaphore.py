"""POSIX semaphores in shared memory.

Ranks order their reads and writes with these and nothing else. A post and the wait that it ends
synchronize memory on every architecture, which a flag polled from Python would not do on Arm.
"""

import ctypes
import time
from collections.abc import Callable
from functools import partial

from .group_state import POLL_SECONDS

SIZE = 64  # a sem_t is 32 bytes; the rest keeps each on a cache line of its own

_libc = ctypes.CDLL(None, use_errno=True)
_libc_keeping_gil = ctypes.PyDLL(None)  # for calls that never block: regaining the GIL can take ms
_Timespec = ctypes.c_long * 2

current_core: Callable[[], int] = _libc_keeping_gil.sched_getcpu


class Semaphore:
    """A view of one semaphore. `post` and `try_wait` are the C functions: 0 means success."""

    def __init__(self, memory: memoryview) -> None:
        self._pointer = ctypes.byref(ctypes.c_char.from_buffer(memory))  # keeps the mapping alive
        self.post: Callable[[], int] = partial(_libc_keeping_gil.sem_post, self._pointer)
        self.try_wait: Callable[[], int] = partial(_libc_keeping_gil.sem_trywait, self._pointer)

    def initialize(self, value: int) -> None:
        if _libc.sem_init(self._pointer, 1, value):
            raise OSError(ctypes.get_errno(), "cannot make a semaphore in shared memory")

    def spin(self, seconds: float) -> bool:
        """Poll for up to `seconds`. Never yield: on a busy machine that costs whole time slices."""
        try_wait, now = self.try_wait, time.perf_counter
        end = now() + seconds
        while try_wait():
            if now() > end:
                return False
        return True

    def sleep(self) -> bool:
        """Block in the kernel for up to `POLL_SECONDS`, and return whether it was acquired."""
        until = _Timespec(*divmod(time.time_ns() + int(POLL_SECONDS * 1e9), 10**9))
        return not _libc.sem_timedwait(self._pointer, until)
