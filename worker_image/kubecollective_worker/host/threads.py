"""Looks at what this process's threads are doing.

In Python 3.11, a look at a running frame allocates, and so may start a garbage collection halfway.
That can deadlock the process (CPython issue 106883), or let the frame's thread run on and free it,
which crashes the process. So the collector is off for each look.
"""

from __future__ import annotations

import gc
import operator
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

_call = operator.methodcaller("__call__")


def top_frames() -> dict[int, FrameType]:
    """The innermost frame of each other thread, by its id. Each is safe to walk outwards."""
    tops: dict[int, FrameType] = {}
    frames: list[FrameType] = []
    _without_collection(
        partial(list, map(tops.update, map(_call, [sys._current_frames]))),
        partial(frames.extend, tops.values()),
        # The list grows as it is read, and so this makes an object for every frame.
        partial(frames.extend, filter(None, map(operator.attrgetter("f_back"), frames))),
    )
    # With this thread's own frames these would be a cycle, which keeps every frame's variables,
    # such as a call's arguments, until the next full garbage collection.
    frames.clear()
    del tops[threading.get_ident()]
    return tops


def all_frames() -> Iterator[FrameType]:
    """Every frame of each other thread in turn, from its innermost."""
    for top in top_frames().values():
        yield from (frame for frame, _ in traceback.walk_stack(top))


def local_variables(frame: FrameType) -> dict[str, Any]:
    """`frame.f_locals`, for a frame of another thread."""
    (found,) = _without_collection(partial(getattr, frame, "f_locals"))
    return found  # type: ignore[no-any-return]


def _without_collection(*calls: Callable[[], Any]) -> list[Any]:
    """The calls must run no bytecode, so that no other thread or fork finds the collector off."""
    if not gc.isenabled():
        return list(map(_call, calls))
    return list(map(_call, (gc.disable, *calls, gc.enable)))[1:-1]
