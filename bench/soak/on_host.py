"""A group of `kc.local`: how to see its status, and to strike it from outside."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from unittest import mock

import kubecollective as kc
from bench.soak import faults, processes, workload
from bench.soak.shared_folder import SharedFolder
from bench.soak.target import Json, Limits
from hack import nccl
from kubecollective.api import GroupStatus
from kubecollective.client.local_folder import GroupFolder
from kubecollective_worker.host import subreaper

#: The outside actions that need no Kubernetes.
ACTIONS = ("", faults.RESET, faults.KILL_AGENT, faults.KILL_COORDINATOR)
_POLL_SECONDS = 0.02


@contextmanager
def started(spec: Json, shared: SharedFolder, limits: Limits) -> Iterator["HostGroup"]:
    """Start a group. If it has GPUs and this host has none, that is a rehearsal of NCCL."""
    (role,) = spec["workers"]
    variables = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    if gpus := role["replicas"] * role.get("gpu", {}).get("count", 0):
        variables = nccl.variables(gpus, not nccl.gpu_count(), host_per_rank=True)
    variables["PYTHONPATH"] = os.pathsep.join(
        filter(None, [variables["PYTHONPATH"], str(shared.path)])
    )
    with mock.patch.dict(os.environ, variables | {workload.FOLDER_VARIABLE: str(shared.path)}):
        group = kc.local(spec, name=shared.path.name, timeout=2 * limits.step, output=None)
    with group, closing(HostGroup(group)) as found:
        yield found


class HostGroup:
    def __init__(self, group: kc.LocalGroup) -> None:
        self._group, self._folder = group, GroupFolder(group.folder)
        self._statuses = [group.status()]
        self._closed = threading.Event()
        self._polling = threading.Thread(target=self._record_statuses, daemon=True)
        self._polling.start()

    def close(self) -> None:
        self._closed.set()
        self._polling.join()

    def connect(self) -> kc.Group:
        return self._group

    def statuses(self) -> Sequence[GroupStatus]:
        return list(self._statuses)

    def events(self) -> None:
        return None

    def strike(self, action: str, rank: int) -> None:
        """Kill the coordinator or an agent. The pods here look alike, so `rank` just picks one."""
        patterns = {
            faults.KILL_AGENT: processes.AGENT,
            faults.KILL_COORDINATOR: processes.COORDINATOR,
        }
        found = self._find(patterns[action])
        os.kill(found[rank % len(found)][0], signal.SIGKILL)

    def restart_delay(self) -> float:
        return 0.0

    def kibibytes(self) -> int:
        found = self._find(processes.COORDINATOR) + self._find(processes.AGENT)
        return sum(kibibytes for _, _, kibibytes in found)

    def save_logs(self, folder: Path) -> None:
        shutil.copytree(self._folder.logs, folder / "logs")

    def _find(self, pattern: str) -> list[processes.Process]:
        """The processes of this group, and of no other, whose command line matches."""
        listed = json.loads(subprocess.check_output([sys.executable, "-ISc", processes.LIST]))
        ours = subreaper.descendants(int(self._folder.pid.read_text()))
        found = [each for each in listed if each[0] in ours and re.match(pattern, each[1])]
        if not found:
            raise RuntimeError(f"No process of the group matches {pattern}.")
        return found

    def _record_statuses(self) -> None:
        written = 0
        while not self._closed.wait(_POLL_SECONDS):
            before, written = written, self._folder.document.stat().st_mtime_ns
            if written != before:
                self._statuses.append(self._group.status())
