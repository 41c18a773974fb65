"""Reads and formats the stack of a rank's main thread."""

from __future__ import annotations

import linecache
import re
import signal
import sys
import sysconfig
import threading
import traceback
from collections.abc import Sequence
from typing import NamedTuple

#: A real-time signal, because SIGUSR1 and SIGUSR2 belong to the user's code. A job's
#: `sitecustomize` has the same number.
DUMP_SIGNAL = signal.SIGRTMIN + 9

_DUMPED = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_RUNTIME = re.compile(r"/kubecollective_worker/|-packages/ray/")
_IDLE = "(idle: no call is running)"


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    source: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


def main_thread_frames() -> list[Frame]:
    top = sys._current_frames()[threading.main_thread().ident or 0]
    return [
        Frame(frame.filename, frame.lineno or 0, frame.name, frame.line or "")
        for frame in traceback.extract_stack(top)
    ]


def parse_dump(dump: str) -> list[Frame]:
    """Read faulthandler's dump of all threads, in which the main thread is last."""
    return [
        Frame(file, int(line), function, linecache.getline(file, int(line)).strip())
        for file, line, function in reversed(_DUMPED.findall(dump.strip().split("\n\n")[-1]))
    ]


def _without_runtime(frames: Sequence[Frame]) -> Sequence[Frame]:
    """Drop the outer frames that only carried the call to the user's code."""
    own = (index for index, frame in enumerate(frames) if not _RUNTIME.search(frame.file))
    return frames[next(own, len(frames)) :]


def render(frames: Sequence[Frame]) -> str:
    lines = [
        f"{frame}\n    {frame.source}" if frame.source else str(frame)
        for frame in _without_runtime(frames)
    ]
    return "\n".join(lines) or (_IDLE if frames else "")


def own_line(frames: Sequence[Frame]) -> str:
    """The innermost frame outside the libraries, or else the innermost one."""
    called = _without_runtime(frames)
    if not called:
        return _IDLE if frames else ""
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    own = [f for f in called if not f.file.startswith(libraries) and not _RUNTIME.search(f.file)]
    return str((own or called)[-1])
