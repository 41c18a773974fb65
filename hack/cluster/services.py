"""The work of a machine's first process: start its services, and reap the processes that end."""

import os
import subprocess
import time
from pathlib import Path

from hack.cluster.machine import Machine
from hack.errors import SetupError


class Services:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._started: dict[int, tuple[str, subprocess.Popen[bytes]]] = {}

    def start(self, program: str, *arguments: str) -> None:
        """Start it in the configuration folder, with a log of its own."""
        with self._log(program).open("a") as log:
            process = subprocess.Popen(
                [program, *arguments], cwd=self._machine.state.config, stdout=log, stderr=log
            )
        self._started[process.pid] = (program, process)

    def check(self) -> None:
        """Raise if a service has ended: half a machine is harder to diagnose than none."""
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            if pid in self._started:
                program, _ = self._started[pid]
                raise SetupError(f"Its {program} ended; {self._log(program)} says why.")

    def supervise(self) -> None:
        """Return when the cluster's folder is deleted, since nothing could stop us after that."""
        while self._machine.pid_file.exists():
            self.check()
            time.sleep(0.5)

    def _log(self, program: str) -> Path:
        return self._machine.state.logs / f"{self._machine.name}-{program}.log"
