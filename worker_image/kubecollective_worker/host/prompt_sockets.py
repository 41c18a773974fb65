"""The Unix sockets on which threads wait at a debugger's prompt. Each exists only meanwhile."""

from __future__ import annotations

import os
import threading
from pathlib import Path

from kubecollective_worker.host import procfs, rundir

_KIND = "prompt-"


def of_this_thread(rank: int) -> Path:
    """A thread's id is in /proc as a pid is, so `rundir.sweep` removes what a dead one leaves."""
    return rundir.process_file(threading.get_native_id(), f"{_KIND}{rank}")


def of_rank(rank: int) -> list[Path]:
    return sorted(rundir.path().glob(f"*.{_KIND}{rank}"))


def waiting_ranks() -> tuple[int, ...]:
    """A process that is killed at its prompt leaves its socket, and may remain as a zombie."""
    names = (name.partition(f".{_KIND}") for name in os.listdir(rundir.path()))
    found = ((thread, rank) for thread, _, rank in names if thread.isdecimal() and rank.isdecimal())
    alive = {int(rank) for thread, rank in found if procfs.state(int(thread)) != "dead"}
    return tuple(sorted(alive))
