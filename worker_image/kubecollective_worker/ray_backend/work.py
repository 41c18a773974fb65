"""Asynchronous collectives: the `Work` that torch waits on, and the queue that orders them."""

import collections
import contextvars
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


class Work(dist.Work):  # type: ignore[misc]
    def __init__(self, result: Any, wait: Callable[["Work", float | None], None] | None = None):
        """`wait` is called with the caller's timeout, if the work is not done when awaited."""
        super().__init__()
        self.source = -1
        self.done = threading.Event()
        self._result = result
        self._wait = wait
        self._error: BaseException | None = None
        self._lock = threading.Lock()
        #: Each with the context of whoever asked for it, in which its callbacks will run.
        self._futures: list[tuple[contextvars.Context, Any]] = []

    def finish(self, error: BaseException | None = None) -> "Work":
        with self._lock:
            self._error, self._wait = error, None
            self.done.set()
        while self._futures:
            context, trigger = self._futures.pop(0)
            context.run(trigger.set_result, None)
        return self

    def wait(self, timeout: timedelta | None = None) -> bool:
        if wait := self._wait:
            wait(self, timeout.total_seconds() if timeout else None)
        if self._error:
            raise self._error
        return True

    def get_future(self) -> Any:
        # Only an exception from a callback reaches C++ as an error. DDP would take one given to
        # `set_exception` for the result.
        trigger = torch.futures.Future()
        future = trigger.then(lambda _: self.result())
        with self._lock:
            if not self.done.is_set():
                self._futures.append((contextvars.copy_context(), trigger))
                return future
        trigger.set_result(None)
        return future

    def result(self) -> Any:
        self.wait()
        return self._result

    def is_completed(self) -> bool:
        return self.done.is_set()

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> BaseException | None:
        return self._error

    def source_rank(self) -> int:
        return self.source

    _source_rank = source_rank


class _CallbackDepth(threading.local):
    depth = 0  # how many futures' callbacks this thread is inside


class CollectiveQueue:
    """Runs a group's collectives one at a time, in the order of the calls.

    Whoever holds `lock` may run them. A blocking call takes it, drains the queue and runs on the
    caller's thread, which saves two wake-ups. Asynchronous calls run on a background thread.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.queue: collections.deque[tuple[Callable[[], None], Work]] = collections.deque()
        self._wakeup = threading.Semaphore(0)
        self._thread: threading.Thread | None = None
        self._start_lock = threading.Lock()
        self._callbacks = _CallbackDepth()
        self._closed = False

    def submit(self, run: Callable[[], None], result: Any) -> Work:
        work = Work(result, self._wait)
        self.queue.append((run, work))
        if self._closed or self._callbacks.depth:
            # A future's callback, such as a DDP hook, may wait for this on the thread it needs.
            self.drain()
            return work
        with self._start_lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="ray-work", daemon=True)
                self._thread.start()
        self._wakeup.release()
        return work

    def drain(self) -> None:
        with self.lock:
            while self.queue:
                run, work = self.queue.popleft()
                try:
                    run()
                except BaseException as error:
                    self._finish(work, error)
                    if not isinstance(error, Exception):
                        raise
                else:
                    self._finish(work, None)

    def close(self) -> None:
        self._closed = True
        self.drain()
        self._wakeup.release()
        if self._thread and not self._callbacks.depth:
            self._thread.join()

    def _finish(self, work: Work, error: BaseException | None) -> None:
        self._callbacks.depth += 1
        try:
            work.finish(error)
        finally:
            self._callbacks.depth -= 1

    def _wait(self, work: Work, seconds: float | None) -> None:
        if self._callbacks.depth:
            self.drain()
        if not work.done.wait(seconds):
            raise RuntimeError(f"Timed out after {seconds:g} s: the collective is still running.")

    def _serve(self) -> None:
        while not self._closed:
            self._wakeup.acquire()
            self.drain()
