"""Tells which call began the code that is running, also in a thread that outlives that call.

The origin is a context variable, so asyncio tasks inherit it. Threads and the jobs of a thread pool
inherit nothing by themselves, and `install` makes them inherit this one variable.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(eq=False)
class Call:
    """A call, as its threads know it."""

    id: str
    #: Whether its function has returned on this rank.
    ended: bool = False
    #: Its threads and jobs that have not ended. A job that is cancelled drops out.
    background: weakref.WeakSet[Origin] = field(default_factory=weakref.WeakSet)


#: Stands for the call in an actor's constructor and `on_formed`. It never ends, so their threads
#: can serve any call. It is the same in every epoch, for a new process among old ones.
FORMATION = Call("formation")

next_number = itertools.count().__next__


@dataclass(eq=False)
class Origin:
    """A call's function, or a thread or a pool's job that comes from it."""

    call: Call
    #: It is a thread or a job, and has not ended.
    in_background: bool = False
    #: Whether an operation of its has been refused.
    refused: bool = False
    #: It is higher for one that began later. A thread or a job has that of its parent.
    number: int = field(default_factory=next_number)


_origin: contextvars.ContextVar[Origin | None] = contextvars.ContextVar("origin", default=None)


def current() -> Origin | None:
    """None in a thread that no call started, such as one of Ray's."""
    origin = _origin.get()
    # On a GPU, a backward pass runs on torch's own threads, which are lent their caller's context.
    # torch 2.8 lends none, and crashes if we stash one for it.
    if origin is None and torch._C._is_key_in_tls("context"):
        context = torch._C._get_obj_in_tls("context")
        return context.get(_origin) if context else None
    return origin


@contextlib.contextmanager
def running(origin: Origin | None) -> Iterator[None]:
    """The code in this block, and all that it starts, has this origin."""
    token = _origin.set(origin)
    try:
        yield
    finally:
        _origin.reset(token)
        if origin:
            origin.in_background = False
            origin.call.background.discard(origin)


@contextlib.contextmanager
def in_call(call_id: str) -> Iterator[Call]:
    """This block is a call's function."""
    call = Call(call_id)
    try:
        with running(Origin(call)):
            yield call
    finally:
        call.ended = True


@functools.cache
def install() -> None:
    start = threading.Thread.start
    submit: Callable[..., Any] = ThreadPoolExecutor.submit

    @functools.wraps(start)
    def start_with_origin(self: Any) -> None:
        if (origin := _for_background()) and self.ident is None:
            run = self.run

            def run_with_origin() -> None:
                vars(self).pop("run", None)  # The thread must not keep itself alive.
                _run(origin, run)

            self.run = run_with_origin
        start(self)

    @functools.wraps(submit)
    def submit_with_origin(self: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        job = functools.partial(_run, _for_background(), fn)
        with running(None):  # A thread that the pool starts for it belongs to no call.
            return submit(self, job, *args, **kwargs)

    threading.Thread.start = start_with_origin  # type: ignore[method-assign]
    ThreadPoolExecutor.submit = submit_with_origin  # type: ignore[method-assign]


def _for_background() -> Origin | None:
    if (parent := current()) is None:
        return None
    origin = Origin(parent.call, in_background=True, number=parent.number)
    parent.call.background.add(origin)
    return origin


def _run(origin: Origin | None, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with running(origin):
        return work(*args, **kwargs)
