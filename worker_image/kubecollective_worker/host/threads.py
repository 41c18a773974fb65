"""Looks at what this process's threads are doing."""

from __future__ import annotations

import gc
import operator
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import cast


def top_frames() -> dict[int, FrameType]:
    """The innermost frame of each thread, by the thread's id.

    In older releases of Python 3.11, a garbage collection inside `sys._current_frames` can
    deadlock the process (CPython issue 106883).
    """
    if not gc.isenabled():
        return sys._current_frames()
    # No bytecode runs between these, so no other thread, and no fork, finds the collector off.
    calls = (gc.disable, sys._current_frames, gc.enable)
    _, frames, _ = map(operator.methodcaller("__call__"), calls)
    return cast("dict[int, FrameType]", frames)


def all_frames() -> Iterator[FrameType]:
    """Every frame of each thread in turn, from its innermost."""
    for top in top_frames().values():
        yield from (frame for frame, _ in traceback.walk_stack(top))
