"""Records some steps with torch's profiler, on request.

The profiler belongs to the thread that starts it. So a request only waits, and the thread that
trains starts and stops the profiler between two steps.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import gzip
import os
import shutil
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kubecollective_worker.host import cgroup, procfs, rundir
from kubecollective_worker.rank.training.signals import raise_if_from_handler

_STOP_SECONDS = 60.0
_LOOK_SECONDS = 0.1
#: A recording ends with the step in which memory has grown by the first, and at once at the second.
#: Ending it takes about `_PEAK_FACTOR` times as much again, and stops the rank for seconds.
GROWTH_BYTES = (32 << 20, 128 << 20)
_PEAK_FACTOR = 12


class ProfileError(Exception):
    """No profile was recorded."""


@dataclass
class _Recording:
    seconds: float
    profile: Any = None
    thread: int = 0
    started: float = 0.0
    #: The process's memory at the start, and by how much it may grow.
    memory: int = 0
    growth: tuple[int, ...] = ()
    error: str = ""
    began: threading.Event = field(default_factory=threading.Event)
    ended: threading.Event = field(default_factory=threading.Event)

    def is_over(self, seconds: float, growth: int) -> bool:
        grown = procfs.resident_bytes(os.getpid()) - self.memory
        return time.monotonic() - self.started >= seconds or grown > growth


class StepProfiler:
    def __init__(self) -> None:
        self._recording: _Recording | None = None
        self._busy = threading.Lock()
        #: Held while the profiler starts, and while a request is withdrawn.
        self._starting = threading.RLock()
        #: From when the script prepares a profiler until it ends that one.
        self._script_profiles = False

    def share_with_script(self) -> None:
        """torch runs one profiler at a time, and raises at a second. The script's goes first."""
        from torch.autograd import profiler

        disable = profiler._disable_profiler

        def after_ours(begin: Callable[..., Any]) -> Callable[..., Any]:
            def stop_ours_and_begin(*args: Any, **kwargs: Any) -> Any:
                self.stop()
                self._script_profiles = True
                return begin(*args, **kwargs)

            return stop_ours_and_begin

        def disable_and_note() -> Any:
            self._script_profiles = False
            return disable()

        profiler._prepare_profiler = after_ours(profiler._prepare_profiler)
        profiler._enable_profiler = after_ours(profiler._enable_profiler)
        profiler._disable_profiler = disable_and_note
        atexit.register(self.stop)
        os.register_at_fork(before=self.stop)  # A data loader's worker would record for ever.

    def record(self, seconds: float, patience: float) -> Path:
        """Record steps for `seconds`, or until memory has grown too much. Return the trace.

        Call it from another thread. It waits `patience` seconds for a step to end.
        """
        if not self._busy.acquire(blocking=False):
            raise ProfileError("another profile is being recorded")
        recording = _Recording(seconds)
        try:
            # All of the pod's ranks may be recording.
            room = cgroup.free_memory() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
            recording.growth = tuple(min(most, room // _PEAK_FACTOR) for most in GROWTH_BYTES)
            self._recording = recording
            recording.began.wait(patience)
            with self._starting:
                if not recording.began.is_set():
                    self._recording = None
                    raise ProfileError(f"it has ended no step within {patience:.0f} s")
            self._wait_for_end(recording, seconds + patience)
            if recording.error:
                raise ProfileError(recording.error)
            return _export(recording.profile)
        finally:
            if recording.ended.is_set() and recording.profile:
                vars(recording.profile).clear()  # It refers to itself, and so would linger.
                with contextlib.suppress(AttributeError):  # Only glibc has it, and needs it.
                    ctypes.CDLL(None).malloc_trim(0)
            self._busy.release()

    def on_step(self) -> None:
        if (recording := self._recording) is None:
            return
        if not recording.began.is_set():
            with self._starting:
                if self._recording is recording:
                    self._start(recording)
        elif recording.is_over(recording.seconds, recording.growth[0]):
            self.stop()

    def stop(self) -> None:
        """End a recording that this thread has started."""
        recording = self._recording
        if not recording or recording.thread != threading.get_ident():
            return
        self._recording = None
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                recording.profile.stop()
        except Exception as error:
            recording.error = f"torch's profiler failed: {error!r}"
            raise_if_from_handler(error)
        finally:
            recording.ended.set()

    def _start(self, recording: _Recording) -> None:
        try:
            import torch

            if self._script_profiles or torch.autograd._profiler_enabled():
                raise ProfileError("the script runs a profiler of its own")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                activities = [torch.profiler.ProfilerActivity.CPU]
                activities += [torch.profiler.ProfilerActivity.CUDA] * torch.cuda.is_initialized()
                recording.profile = torch.profiler.profile(activities=activities)
                recording.profile.start()
            recording.thread, recording.started = threading.get_ident(), time.monotonic()
            recording.memory = procfs.resident_bytes(os.getpid())
        except Exception as error:
            own = isinstance(error, ProfileError)
            recording.error = str(error) if own else f"torch's profiler failed: {error!r}"
            self._recording = None
            recording.ended.set()
            raise_if_from_handler(error)
        finally:
            recording.began.set()

    def _wait_for_end(self, recording: _Recording, seconds: float) -> None:
        """A recording takes ever more memory, so it must end even if no further step does."""
        while not (recording.ended.is_set() or recording.is_over(seconds, recording.growth[1])):
            recording.ended.wait(_LOOK_SECONDS)
        deadline = time.monotonic() + _STOP_SECONDS
        while not recording.ended.is_set():
            if time.monotonic() > deadline:
                raise ProfileError("it is blocked in the middle of a step")
            ctypes.pythonapi.Py_AddPendingCall(_stop_on_main_thread(self), None)
            recording.ended.wait(0.5)


@functools.cache
def _stop_on_main_thread(profiler: StepProfiler) -> Any:
    import torch

    def stop(_: object) -> int:
        if torch._C._current_graph_task_id() == -1:  # `backward` has a thread's state of its own.
            profiler.stop()
        return 0

    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(stop)


def _export(profile: Any) -> Path:
    plain, packed = (rundir.process_file(os.getpid(), kind) for kind in ("json", "gz"))
    try:
        profile.export_chrome_trace(str(plain))
        with plain.open("rb") as source, gzip.open(packed, "wb", compresslevel=3) as target:
            shutil.copyfileobj(source, target)
    finally:
        plain.unlink(missing_ok=True)
    return packed
