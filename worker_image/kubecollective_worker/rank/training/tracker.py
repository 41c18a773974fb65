"""Does all that follows a step: counts it, measures it, and notes it for the agent."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from kubecollective_worker import backends
from kubecollective_worker.backends import cuda
from kubecollective_worker.contracts.progress import SAVED_STEP_VARIABLE, is_tracked
from kubecollective_worker.host import rundir, step_notes
from kubecollective_worker.rank.training.collective_time import CollectiveTime
from kubecollective_worker.rank.training.counter import StepCounter
from kubecollective_worker.rank.training.profiler import StepProfiler
from kubecollective_worker.rank.training.schedule import Schedule
from kubecollective_worker.rank.training.signals import raise_if_from_handler

#: Returns an optimizer's own count of steps: 0 if it has none, and None until it is known.
OwnCount = Callable[[], int | None]
#: A note costs 0.1 ms, so quicker steps than this share one. A killed rank loses the last of them.
NOTE_SECONDS = 0.1
#: They share one only so long after a `poll`: without polls, a pause would leave the last unnoted.
_POLLED_SECONDS = 5.0


def _guarded(method: Callable[..., None]) -> Callable[..., None]:
    """Run a method only where there is something to track, and let no error of its own escape."""

    @functools.wraps(method)
    def guarded(tracker: Tracker, *args: Any) -> None:
        if not tracker.on or tracker.rank is None or os.getpid() != tracker.pid:
            return
        try:
            with tracker.lock:
                method(tracker, *args)
        except Exception as error:
            raise_if_from_handler(error)
            tracker.on = False
            with contextlib.suppress(OSError, ValueError):
                print(f"kubecollective: steps are no longer counted: {error!r}", file=sys.stderr)

    return guarded


class Tracker:
    def __init__(self, rank: int | None, saved_step: int = 0) -> None:
        """With no `rank` it does nothing until `in_call`."""
        self.profiler = StepProfiler()
        self.on = is_tracked(os.environ)
        self.rank, self.pid, self.lock = rank, os.getpid(), threading.RLock()
        self._saved_earlier = saved_step
        self._polled_until = 0.0
        self._writer: step_notes.Writer | None = None
        self._loaded = self._explicit = self._new_call = False
        #: The optimizers that have stepped in the latest step, and ever.
        self._stepped: list[weakref.ref[Any]] = []
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()
        self._earlier = None if rank is None else step_notes.read(rank)
        self._counter: StepCounter | None = None
        #: Set until the number of the first step is known.
        self._own_count: OwnCount | None = None
        self._start_over()

    @_guarded
    def optimizer_step(self, optimizer: Any, own_count: Callable[[Any], OwnCount]) -> None:
        """Several optimizers make one step. The next begins when one of them steps again."""
        if cuda.capturing():
            return
        stepped = weakref.ref(optimizer)
        if stepped not in self._stepped:
            if self._new_call and optimizer not in self._known:
                self._explicit = False
                self._start_over()
            self._known.add(optimizer)
            if self._counter and any(each() for each in self._stepped):
                self._stepped.append(stepped)
                return
        self._stepped = [stepped]
        if self._explicit:
            return
        if not self._counter:
            self._own_count = own_count(optimizer)
        self._step(None)

    @_guarded
    def explicit_step(self, number: int | None) -> None:
        if "torch" in sys.modules and cuda.capturing():
            return
        if not self._explicit:
            self._explicit = True
            self._start_over()
        self._step(number)

    def checkpoint_loaded(self) -> None:
        self._loaded = True

    @_guarded
    def checkpoint_saved(self) -> None:
        if self._counter:
            steps = self._counter.summary()
            self._figures |= {"saved_step": steps.step, "saved_time": steps.time}
            self._write(self._counter)

    @_guarded
    def snapshot_whole(self, step: int) -> None:
        if self._counter:
            self._figures["snapshot_step"] = step
            self._write(self._counter)

    def poll(self) -> None:
        """Call it every second or so, from another thread."""
        self._polled_until = time.time() + _POLLED_SECONDS
        self.flush()

    def flush(self) -> None:
        """Note the steps that no note has yet. Any thread may call it, and does not wait."""
        if self.lock.acquire(blocking=False):
            try:
                self._write_new()
            finally:
                self.lock.release()

    @contextlib.contextmanager
    def in_call(self, rank: int) -> Iterator[None]:
        """Track a warm rank's call. One with a new optimizer counts from the start."""
        self.rank, self._new_call = rank, True
        if self._counter:
            self._counter.resume(time.time())
        try:
            yield
        finally:
            self.profiler.stop()
            self.flush()
            with self.lock:
                if self._writer:  # The next call may start a command, which notes its own steps.
                    self._writer.close()
                self._writer = None

    def _start_over(self) -> None:
        self._counter = self._own_count = None
        self._collectives = CollectiveTime()
        #: The fields of `Steps` that the counter does not know.
        self._figures: dict[str, Any] = {}
        self._schedule = Schedule()
        #: When the latest step that is in a note ended.
        self._noted = 0.0

    def _step(self, number: int | None) -> None:
        now, self._new_call, seconds = time.time(), False, 0.0
        if counter := self._counter:
            seconds = now - counter.step_began
            self._collectives.add_step(counter.step_began, now)
            counter.add(now, number)
        else:
            first = self._saved_earlier + 1 if self._loaded else 1
            earlier = self._earlier if number is None else None
            counter = self._counter = StepCounter(now, first if number is None else number, earlier)
        if self._own_count and (count := self._own_count()) is not None:
            self._own_count = None
            if count:
                counter.renumber(count)
        if self._schedule.ends_period(now, seconds):
            self._measure(now)
        if now > self._polled_until or abs(now - self._noted) >= NOTE_SECONDS:
            self._write(counter)
        self.profiler.on_step()

    def _measure(self, now: float) -> None:
        if not self._schedule.is_due(now):
            self._collectives.skip()
            return
        start = time.thread_time()
        if "torch" in sys.modules:
            since = self._collectives.since
            if found := self._collectives.measure(each.timings(since) for each in backends.ALL):
                self._figures["collectives"] = found
            self._figures["gpu_memory"] = cuda.reserved_memory()
        self._schedule.measured(time.thread_time() - start)

    @_guarded
    def _write_new(self) -> None:
        if self._counter and self._counter.time != self._noted:
            self._write(self._counter)

    def _write(self, counter: StepCounter) -> None:
        if self._own_count or self.rank is None:
            return
        self._noted, steps = counter.time, counter.summary(pid=self.pid, **self._figures)
        try:
            self._writer = self._writer or step_notes.Writer(self.rank)
            self._writer.write(steps)
        except OSError as error:  # The disk is full, or another process counts.
            raise_if_from_handler(error)


@functools.cache
def of_process() -> Tracker:
    """This process's tracker. A job's script finds its rank in the environment."""
    rank = os.environ.get("KUBECOLLECTIVE_RANK", "") if rundir.VARIABLE in os.environ else ""
    saved = os.environ.get(SAVED_STEP_VARIABLE, "")
    own = Tracker(int(rank) if rank.isdecimal() else None, int(saved) if saved.isdecimal() else 0)
    atexit.register(own.flush)
    return own
