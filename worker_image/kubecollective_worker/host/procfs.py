"""Reads process state from /proc, which works even if the process hangs."""

from __future__ import annotations

import contextlib
import mmap
import re
from pathlib import Path
from typing import Literal

_PF_EXITING = 0x4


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


def parent(pid: int) -> int:
    """The pid of the process's parent, or 0 if the process is gone."""
    fields = _stat_fields(pid)
    return int(fields[1]) if fields else 0


def started(pid: int) -> int:
    """When the process started, in ticks since boot, or 0. It tells a reused pid from the first."""
    fields = _stat_fields(pid)
    return int(fields[19]) if fields else 0


def name(pid: int) -> str:
    """The name of the process's program, or nothing if the process is gone."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
    return ""


def children(pid: int) -> list[int] | None:
    """The child processes of the process's main thread. None if the kernel does not say."""
    with contextlib.suppress(OSError):
        return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_bytes().split()))
    return None


def has_children(pid: int) -> bool:
    """Whether the process's main thread has child processes. True if the kernel does not say."""
    return children(pid) != []


def own_threads() -> dict[int, str]:
    """The name of each of this process's threads, by its id."""
    return {int(task.name): name(int(task.name)) for task in Path("/proc/self/task").iterdir()}


def sleeps(thread: int) -> bool:
    """Whether the thread is neither running nor waiting for a CPU."""
    return _stat_fields(thread)[:1] in ([b"S"], [])


def catches(pid: int, signal: int) -> bool:
    """Whether the process has a handler for the signal."""
    with contextlib.suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_bytes()
        if mask := re.search(rb"^SigCgt:\s*(\w+)", status, re.MULTILINE):
            return bool(int(mask[1], 16) >> (signal - 1) & 1)
    return False


def resident_bytes(pid: int) -> int:
    fields = _stat_fields(pid)
    return int(fields[21]) * mmap.PAGESIZE if fields else 0
