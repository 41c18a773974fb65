"""`run`, `submit`, `call` and `rank`, for anything that has a lane to its ranks."""

from __future__ import annotations

import operator
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar, cast

from kubecollective.client.call_queue import CallQueue
from kubecollective.client.packing import pack

T = TypeVar("T")


class AllRanks:
    """Any number of threads may use one of these at once."""

    def __init__(self, queue: Callable[[], CallQueue]) -> None:
        self._queue = queue

    def run(
        self, function: Callable[..., T], /, *args: Any, timeout: float | None = None, **kwargs: Any
    ) -> list[T]:
        """Run `function(ctx, *args, **kwargs)` on every rank. Returns results in rank order.

        `timeout` includes the wait for earlier calls. When it passes, the ranks are interrupted.
        """
        call = pack(_function(function), args, kwargs, None, timeout)
        return cast("list[T]", self._queue().run(call))

    def submit(
        self, function: Callable[..., T], /, *args: Any, timeout: float | None = None, **kwargs: Any
    ) -> Future[list[T]]:
        """Like `run`, but returns at once. Cancelling the future interrupts the call."""
        return self._queue().submit(pack(_function(function), args, kwargs, None, timeout))

    def call(
        self, method: str, /, *args: Any, timeout: float | None = None, **kwargs: Any
    ) -> list[Any]:
        """Call a method of every rank's actor instance. Returns results in rank order."""
        return cast(
            "list[Any]", self._queue().run(pack(_name(method), args, kwargs, None, timeout))
        )

    def rank(self, rank: int) -> OneRank:
        """The same calls for one rank alone. They must not make collectives."""
        return OneRank(self._queue(), operator.index(rank))


class OneRank:
    """Its calls take their place in the same order as those to all ranks."""

    def __init__(self, queue: CallQueue, rank: int) -> None:
        self._queue = queue
        self._rank = rank

    def run(
        self, function: Callable[..., T], /, *args: Any, timeout: float | None = None, **kwargs: Any
    ) -> T:
        call = pack(_function(function), args, kwargs, self._rank, timeout)
        return cast("T", self._queue.run(call))

    def submit(
        self, function: Callable[..., T], /, *args: Any, timeout: float | None = None, **kwargs: Any
    ) -> Future[T]:
        return self._queue.submit(pack(_function(function), args, kwargs, self._rank, timeout))

    def call(self, method: str, /, *args: Any, timeout: float | None = None, **kwargs: Any) -> Any:
        return self._queue.run(pack(_name(method), args, kwargs, self._rank, timeout))


def _function(value: Callable[..., T]) -> Callable[..., T]:
    if not callable(value):
        raise TypeError(f"expected a function, not {value!r}. For an actor's method, use call()")
    return value


def _name(value: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"expected the name of a method, not {value!r}. For a function, use run()")
    return value
