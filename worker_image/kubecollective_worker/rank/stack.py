"""Reads and formats the stack of a rank's main thread."""

from __future__ import annotations

import functools
import linecache
import re
import signal
import sysconfig
import threading
import traceback
from collections.abc import Sequence
from typing import NamedTuple

from kubecollective_worker.host import threads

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
    top = threads.top_frames()[threading.main_thread().ident or 0]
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
    return str(([frame for frame in called if is_users(frame.file)] or called)[-1])


def is_runtime(file: str) -> bool:
    """Whether a file is ours or Ray's."""
    return bool(_RUNTIME.search(file))


def is_users(file: str) -> bool:
    """Whether a file is neither Python's, nor an installed package's, nor ours."""
    return not (is_plumbing(file) or file.startswith(_paths("stdlib", "purelib", "platlib")))


def is_plumbing(file: str) -> bool:
    """Whether a file is ours, Ray's, or of Python's standard library."""
    standard = file.startswith((*_paths("stdlib"), "<frozen ")) and "-packages/" not in file
    return standard or bool(_RUNTIME.search(file))


@functools.cache
def _paths(*names: str) -> tuple[str, ...]:
    return tuple(map(sysconfig.get_path, names))
