"""Runs one container of a local pod as a process tree, in place of the kubelet."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from kubecollective_operator.model.observation import Crash, ObservedContainer
from kubecollective_worker.contracts.text import plain
from kubecollective_worker.host import orphans, subreaper
from kubecollective_worker.host.logs import Log
from kubecollective_worker.host.process import Process

#: A container that exits is restarted, but at most once in this time.
_RESTART_SECONDS = 5.0

#: The subreapers of all containers. Any other child of this process is left from a killed one.
_subreapers: set[int] = set()


class HostContainer:
    def __init__(
        self, name: str, command: Sequence[str], variables: Mapping[str, str], log: Path
    ) -> None:
        self._name, self._command, self._variables, self._log = name, command, variables, log
        self._process: Process | None = None
        self._crash: Crash | None = None
        self._started = -_RESTART_SECONDS

    def observe(self) -> ObservedContainer:
        return ObservedContainer(self._name, running=self._process is not None, crash=self._crash)

    def sync(self) -> bool:
        """Record that the process exited, or start it if it is time to. True if it did either."""
        if self._process:
            if (code := self._process.wait(0)) is None:
                return False
            _subreapers.discard(self._process.pid)
            if self._process.subreaper_killed and orphans.kill_adopted(os.getpid(), _subreapers):
                return False
            with contextlib.closing(Log(self._log, prefix="")) as log:
                ran = time.monotonic() - self._started
                self._crash = Crash("Error", code, plain(log.tail()), time.time(), ran)
            self._process = None
            return True
        if time.monotonic() < self._started + _RESTART_SECONDS:
            return False
        self._started = time.monotonic()
        subreaper.become_subreaper()
        with self._log.open("ab") as output:
            self._process = Process(self._command, self._variables, output=output)
        _subreapers.add(self._process.pid)
        return True

    async def stop(self) -> None:
        """Kill the process tree. The coordinator has already given the ranks their grace period."""
        process, self._process = self._process, None
        if process:
            await asyncio.to_thread(process.stop, 0)
            _subreapers.discard(process.pid)
