"""Notices the ranks that stop in the debugger during a call, and has its waiter show their prompts.

Only the main thread reads the user's input, and only while it waits for that call. So a prompt
never competes with a REPL for the keyboard, and Ctrl-C works at it.
"""

from __future__ import annotations

import collections
import math
import threading
import time
from collections.abc import Callable, Collection
from concurrent import futures
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

if TYPE_CHECKING:
    from kubecollective.client.coordinator import CoordinatorClient

T = TypeVar("T")

_POLL_SECONDS = 0.1


class Stop(NamedTuple):
    """A rank that has said that it waits at a prompt."""

    coordinator: CoordinatorClient
    role: str
    rank: int


#: In the order in which they get their prompts.
Stops = collections.deque[Stop]


class CallFuture(futures.Future[T]):
    """The future of a call. Its `result` shows the prompts of the call's ranks."""

    def __init__(self, stops: Stops) -> None:
        super().__init__()
        self.stops = stops

    def result(self, timeout: float | None = None) -> T:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        wait([self], deadline)
        return super().result(None if timeout is None else max(deadline - time.monotonic(), 0))


def may_prompt() -> bool:
    return threading.current_thread() is threading.main_thread()


def wait(calls: Collection[CallFuture[Any]], deadline: float = math.inf) -> None:
    """Show prompts until all the calls are done, one has failed, or it is `deadline`."""

    def over() -> bool:
        done = [call for call in calls if call.done()]
        failed = any(call.cancelled() or call.exception() for call in done)
        return failed or len(done) == len(calls) or time.monotonic() >= deadline

    prompts = None
    while not over():
        if may_prompt() and any(call.stops for call in calls):
            from kubecollective.client.prompts import Prompts  # It imports the calls' transport.

            prompts = prompts or Prompts([call.stops for call in calls], over)
            prompts.show_next()
        else:
            seconds = min(_POLL_SECONDS, deadline - time.monotonic())
            futures.wait(calls, seconds, futures.FIRST_EXCEPTION)


def prompt_during(receive: Callable[[], T], stops: Stops, abort: Callable[[], None]) -> T:
    """Run `receive` in another thread, and show prompts in this one. `abort` makes it return."""
    future: CallFuture[T] = CallFuture(stops)

    def work() -> None:
        try:
            future.set_result(receive())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=work, name="kubecollective-call", daemon=True)
    thread.start()
    try:
        return future.result()
    except BaseException:
        abort()
        thread.join()
        raise
