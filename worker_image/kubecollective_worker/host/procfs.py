"""Reads process state from /proc and the cgroup, which works even if the process hangs."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path
from typing import Literal

_PF_EXITING = 0x4
_OOM_COUNTERS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control")


def _stat_fields(pid: int) -> list[bytes]:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []


def gone(pid: int) -> bool:
    """Whether every thread of the process has exited. A zombie counts as gone."""
    fields = _stat_fields(pid)
    return not fields or (fields[0] == b"Z" and int(fields[17]) <= 1)


def state(pid: int) -> Literal["alive", "stopped", "dead"]:
    """The process's state. It is "dead" from the moment that it begins to exit.

    Its peers can see its sockets close before the exit is complete.
    """
    fields = _stat_fields(pid)
    if not fields or fields[0] in (b"Z", b"X") or int(fields[6]) & _PF_EXITING:
        return "dead"
    return "stopped" if fields[0] == b"T" else "alive"


def has_children(pid: int) -> bool:
    """Whether the process's main thread has child processes. True if the kernel does not say."""
    try:
        return bool(Path(f"/proc/{pid}/task/{pid}/children").read_bytes())
    except OSError:
        return True


def oom_kills() -> int:
    """How many of this container's processes were killed for lack of memory."""
    for counter in _OOM_COUNTERS:
        with contextlib.suppress(OSError):
            if found := re.search(r"^oom_kill (\d+)", Path(counter).read_text(), re.MULTILINE):
                return int(found[1])
    return 0
