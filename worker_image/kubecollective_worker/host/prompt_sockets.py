"""The Unix sockets on which threads wait at a debugger's prompt. Each exists only meanwhile."""

from __future__ import annotations

import os
import threading
from pathlib import Path

from kubecollective_worker.host import rundir

_KIND = "prompt-"


def of_this_thread(rank: int) -> Path:
    """A thread's id is in /proc as a pid is, so `rundir.sweep` removes what a dead one leaves."""
    return rundir.process_file(threading.get_native_id(), f"{_KIND}{rank}")


def of_rank(rank: int) -> list[Path]:
    return sorted(rundir.path().glob(f"*.{_KIND}{rank}"))


def waiting_ranks() -> tuple[int, ...]:
    names = (name.partition(f".{_KIND}") for name in os.listdir(rundir.path()))
    alive = (rank for thread, _, rank in names if rank and os.path.exists(f"/proc/{thread}"))
    return tuple(sorted({int(rank) for rank in alive if rank.isdecimal()}))
