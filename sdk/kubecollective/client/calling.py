"""The methods that make calls, shared by `Group`, `Role` and `ActorGroup`."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar, cast

from kubecollective.client.call_queue import CallQueue
from kubecollective.client.on_formed import pack_on_formed
from kubecollective.client.packing import pack
from kubecollective_worker.contracts.builtin_calls import BuiltinCall

T = TypeVar("T")


class AllRanks:
    """Makes calls on every rank of a role. It is thread-safe."""

    def __init__(self, queue: Callable[[], CallQueue]) -> None:
        self._queue = queue

    def run(
        self, function: Callable[..., T], /, *args: Any, timeout: float | None = None, **kwargs: Any
    ) -> list[T]:
        """Run `function(ctx, *args, **kwargs)` on every rank. Returns results in rank order.

        `timeout` includes the wait for earlier calls. When it passes, the ranks are interrupted.
        """
        call = pack(_check_function(function), args, kwargs, None, timeout)
        return cast("list[T]", self._queue().run(call))

    def submit(
        self, function: Callable[..., T], /, *args: Any, timeout: float | None = None, **kwargs: Any
    ) -> Future[list[T]]:
        """Like `run`, but returns at once. Cancelling the future interrupts the call."""
        return self._queue().submit(pack(_check_function(function), args, kwargs, None, timeout))

    def call(
        self, method: str, /, *args: Any, timeout: float | None = None, **kwargs: Any
    ) -> list[Any]:
        """Call a method of every rank's actor instance. Returns results in rank order."""
        return cast(
            "list[Any]",
            self._queue().run(pack(_check_method_name(method), args, kwargs, None, timeout)),
        )

    def debug(
        self, function: Callable[..., T], /, *args: Any, timeout: float | None = None, **kwargs: Any
    ) -> list[T]:
        """Like `run`, but if a rank raises, first open a pdb prompt where it did."""
        call = pack(_check_function(function), args, kwargs, None, timeout)
        call = dataclasses.replace(call, builtin=BuiltinCall.DEBUG.value)
        return cast("list[T]", self._queue().run(call))

    def on_formed(
        self,
        function: Callable[..., object] | None,
        /,
        *args: Any,
        timeout: float | None = None,
        **kwargs: Any,
    ) -> None:
        """Run `function(ctx, *args, **kwargs)` on every rank now, and after each re-formation.

        Build there whatever holds a process group, such as a DDP model. It replaces the role's
        earlier function, and None removes that. One that fails is removed.
        """
        self._queue().run(pack_on_formed(function, args, kwargs, timeout))

    def rank(self, rank: int) -> OneRank:
        """Return `run`, `submit`, `call` and `debug` for one rank, which may use no collective."""
        return OneRank(self._queue(), operator.index(rank))


class OneRank:
    """Makes calls on one rank. They share one queue with the calls to all ranks."""

    def __init__(self, queue: CallQueue, rank: int) -> None:
        self._queue = queue
        self._rank = rank

    def run(
        self, function: Callable[..., T], /, *args: Any, timeout: float | None = None, **kwargs: Any
    ) -> T:
        call = pack(_check_function(function), args, kwargs, self._rank, timeout)
        return cast("T", self._queue.run(call))

    def submit(
        self, function: Callable[..., T], /, *args: Any, timeout: float | None = None, **kwargs: Any
    ) -> Future[T]:
        return self._queue.submit(
            pack(_check_function(function), args, kwargs, self._rank, timeout)
        )

    def call(self, method: str, /, *args: Any, timeout: float | None = None, **kwargs: Any) -> Any:
        return self._queue.run(pack(_check_method_name(method), args, kwargs, self._rank, timeout))

    def debug(
        self, function: Callable[..., T], /, *args: Any, timeout: float | None = None, **kwargs: Any
    ) -> T:
        call = pack(_check_function(function), args, kwargs, self._rank, timeout)
        call = dataclasses.replace(call, builtin=BuiltinCall.DEBUG.value)
        return cast("T", self._queue.run(call))


def _check_function(value: Callable[..., T]) -> Callable[..., T]:
    if not callable(value):
        raise TypeError(f"expected a function, not {value!r}. For an actor's method, use call()")
    return value


def _check_method_name(value: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"expected the name of a method, not {value!r}. For a function, use run()")
    return value
