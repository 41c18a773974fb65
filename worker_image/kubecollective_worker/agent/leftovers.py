"""Ends all that earlier ranks and agents have left in the container, before new ranks start."""

from __future__ import annotations

import asyncio
import json
import os
import signal
import time
from collections.abc import Callable, Iterable

from kubecollective_worker.contracts.errors import FormationError
from kubecollective_worker.contracts.protocol import STOP_FAILED
from kubecollective_worker.host import orphans, procfs, rundir, subreaper

#: How long a process may take to die after SIGKILL. Freeing much memory takes seconds.
DYING_SECONDS = 60.0


class Leftovers:
    """Takes the container over from the last agent, which it kills with that agent's ranks.

    Ray kills a dead coordinator's actors too, but does not say when they are gone.
    """

    def __init__(self) -> None:
        self._file = rundir.path() / "agent"
        recorded = json.loads(self._file.read_text()) if self._file.exists() else []
        #: The start time of each process that must die, by pid.
        self._doomed = {pid: started for pid, started in recorded if pid != os.getpid()}
        self._recorded: dict[int, int] = {}
        self.kill()
        self.record(())

    def record(self, ranks: Iterable[int]) -> None:
        """Write down this agent's pid and those of its ranks, for the next agent."""
        self._recorded = {pid: procfs.started(pid) for pid in (os.getpid(), *ranks)}
        new = self._file.with_name(f"{os.getpid()}.agent")
        new.write_text(json.dumps([*self._recorded.items(), *self._doomed.items()]))
        new.replace(self._file)

    def add(self, pid: int) -> None:
        """Have the next `clear` kill this recorded rank too."""
        self._doomed[pid] = self._recorded[pid]

    async def clear(self) -> None:
        """Kill the leftovers, and return once they are gone."""
        await until_gone(self.kill, DYING_SECONDS)

    def kill(self) -> list[int]:
        """Kill the leftovers, and return those that are not gone yet."""
        self._doomed = {
            pid: started
            for pid, started in self._doomed.items()
            if procfs.started(pid) == started and not procfs.gone(pid)
        }
        subreaper.send_signal(self._doomed, signal.SIGKILL)
        # The orphans come second, because a process that is gone has handed its children over.
        return [*self._doomed, *orphans.kill()]


async def until_gone(remaining: Callable[[], list[int]], seconds: float) -> None:
    """Wait until `remaining` returns no pid. Raises if it still does after `seconds`."""
    start = time.monotonic()
    while pids := remaining():
        waited = time.monotonic() - start
        if waited > seconds:
            pid = (subreaper.descendants(pids[0]) or pids)[-1]
            raise FormationError(
                STOP_FAILED,
                f"process {pid} ({procfs.name(pid)}) of an earlier epoch does not end after "
                "SIGKILL. It may be stuck in a driver or a mount: check the node",
            )
        await asyncio.sleep(min(0.1, 0.002 + waited / 10))
