"""The files with which a job's training loop and its agent arrange a last snapshot.

A signal would not do: with a handler for SIGTERM, a rank that waits for a dead peer would no longer
die at once. So for a planned stop, the agent asks first, and sends SIGTERM when the loop is done.
"""

from __future__ import annotations

from kubecollective_worker.host import rundir


def begin(rank: int, can_save: bool) -> None:
    """Note that the rank is in a loop. With `can_save`, it can write a durable checkpoint."""
    rundir.rank_file(rank, _kind(can_save)).touch()


def end(rank: int) -> None:
    for can_save in (False, True):
        rundir.rank_file(rank, _kind(can_save)).unlink(missing_ok=True)


def is_running(rank: int) -> bool:
    return rundir.rank_file(rank, _kind(False)).exists() or saves(rank)


def saves(rank: int) -> bool:
    return rundir.rank_file(rank, _kind(True)).exists()


def ask_to_stop(rank: int) -> None:
    rundir.rank_file(rank, "stop").touch()


def is_asked_to_stop(rank: int) -> bool:
    return rundir.rank_file(rank, "stop").exists()


def _kind(can_save: bool) -> str:
    return "saving-loop" if can_save else "loop"
