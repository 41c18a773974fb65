"""One machine of a local cluster, seen from the host.

A machine is a process tree in namespaces and cgroups of its own. Killing its first process makes
the kernel end the rest, and take away its mounts and links.
"""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hack import paths, tools
from hack.cluster import cgroups
from hack.cluster.cgroups import Cgroup
from hack.cluster.layout import StateFolder
from hack.commands import run
from hack.errors import SetupError
from hack.waiting import wait_for


@dataclass(frozen=True)
class Machine:
    state: StateFolder
    name: str

    @property
    def home(self) -> Path:
        return self.state.home(self.name)

    @property
    def cgroups(self) -> list[Cgroup]:
        return [cgroup.child(self.name) for cgroup in cgroups.load(self.state.cgroups)]

    @property
    def pid_file(self) -> Path:
        return self.home / "pid"

    @property
    def pid(self) -> int | None:
        """The pid of its first process, or None if that has ended, even if the pid was reused."""
        try:
            pid, identity = self.pid_file.read_text().split()
        except (FileNotFoundError, ValueError):
            return None
        return int(pid) if _identity(int(pid)) == identity else None

    def record(self, pid: int) -> None:
        self.pid_file.write_text(f"{pid} {_identity(pid)}\n")

    def start(self, listener: socket.socket | None = None) -> None:
        """Boot it, detached from the caller and with nothing of the caller's environment."""
        self.stop()
        self.home.mkdir(exist_ok=True)
        passed = [listener.fileno()] if listener else []
        boot = [sys.executable, "-m", "hack.cluster.boot", str(self.state.folder), self.name]
        with self._log.open("a") as log:
            subprocess.run(
                [*boot, *map(str, passed)],
                cwd=paths.ROOT,
                env=self._environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=passed,
                start_new_session=True,
            )
        self.require_running()

    def stop(self) -> None:
        if pid := self.pid:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            wait_for(lambda: self.pid is None, f"{self.name} to stop", interval=0.02)
        for cgroup in self.cgroups:
            cgroups.remove(cgroup)
        self.pid_file.unlink(missing_ok=True)

    def require_running(self) -> int:
        if pid := self.pid:
            return pid
        lines = self._log.read_text().splitlines() if self._log.exists() else []
        raise SetupError(f"{self.name} is not running. {' '.join(lines[-1:])} See {self._log}.")

    def run(self, *argv: str | Path, check: bool = True) -> str:
        """Run a program inside, as root. It sees this machine's processes, network and mounts."""
        return self._enter("--net", "--mount", "--pid", "--uts", "--ipc", "--", *argv, check=check)

    def ip(self, *arguments: str, check: bool = True) -> str:
        """Run `ip` on this machine's network. Process numbers are still the host's."""
        return self._enter("--net", "--", "ip", *arguments, check=check)

    def _enter(self, *argv: str | Path, check: bool) -> str:
        target = f"--target={self.require_running()}"
        return run("nsenter", target, *argv, check=check, env=self._environment())

    @property
    def _log(self) -> Path:
        return self.state.logs / f"{self.name}.log"

    def _environment(self) -> dict[str, str]:
        programs = (tools.servers() / "bin", tools.unpacked("containerd").parent, tools.SYSTEM_PATH)
        path = os.pathsep.join(map(str, programs))
        return {"HOME": str(self.home), "PATH": path, **tools.GO_SETTINGS}


def _identity(pid: int) -> str | None:
    """The host's boot id and a live process's start time, which tell it from a reused pid."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return None if fields[0] in "ZX" else f"{boot}/{fields[19]}"
