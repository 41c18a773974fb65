"""Finds the environment and the folder in which a rank's code runs just now."""

from __future__ import annotations

import asyncio
import contextlib
import os
from pathlib import Path

from kubecollective_worker.agent import rank_monitor
from kubecollective_worker.agent.services.base import ServedRank
from kubecollective_worker.rank import debugger, launcher, torchrun
from kubecollective_worker.rank.preload import folder as preload

#: With these, another process would report steps and errors as if it were the rank.
_ONLY_FOR_THE_RANK = (
    "KUBECOLLECTIVE_RANK",
    "KUBECOLLECTIVE_WORLD_SIZE",
    "TORCHELASTIC_ERROR_FILE",
    debugger.RANK_VARIABLE,
    launcher.VARIABLE,
    preload.VARIABLE,
)
_PROBE_SECONDS = 2.0


def of_rank(rank: ServedRank) -> tuple[dict[str, str], Path]:
    """Those of the rank's script if one runs, or else of its actor, or else of a new command."""
    environment, folder = rank.environment(), rank.folder
    if rank.pid:
        with contextlib.suppress(OSError):  # It has just ended.
            pid = rank_monitor.working_pid(rank.pid)
            environment, folder = _environment(pid), Path(f"/proc/{pid}/cwd").resolve(strict=True)
    for name in _ONLY_FOR_THE_RANK:
        environment.pop(name, None)
    if environment.get("PYTHONBREAKPOINT") == debugger.HOOK:
        del environment["PYTHONBREAKPOINT"]
    if (path := environment.get("PYTHONPATH")) is not None:
        environment["PYTHONPATH"] = ":".join(p for p in path.split(":") if p != str(torchrun.SITE))
    return environment | {"PWD": str(folder)}, folder


def _environment(pid: int) -> dict[str, str]:
    """The kernel knows only the variables with which a process started, so ask that one first."""
    if answer := asyncio.run(rank_monitor.ask_probe(pid, ["environment"], _PROBE_SECONDS)):
        return dict(answer)
    entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    return {name: value for name, _, value in (each.partition("=") for each in entries) if name}
