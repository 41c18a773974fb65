"""A group of `kc.local`: how to see its status, and to strike it from outside."""

import json
import os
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
from kubecollective.api import GroupStatus, PodStatus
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
    if gpus := (role["replicas"] + role.get("spares", 0)) * role.get("gpu", {}).get("count", 0):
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

    def strike(self, action: str, pod: PodStatus) -> PodStatus | None:
        pattern, inside = {
            faults.KILL_AGENT: (processes.AGENT, pod),
            faults.KILL_COORDINATOR: (processes.COORDINATOR, None),
        }[action]
        os.kill(self._find(pattern, inside)[0], signal.SIGKILL)
        return inside

    def restart_delay(self) -> float:
        return 0.0

    def kibibytes(self) -> int:
        found = [self._find(processes.AGENT, pod) for pod in self._statuses[-1].workers[0].pods]
        found.append(self._find(processes.COORDINATOR))
        return sum(kibibytes for _, _, kibibytes in found)

    def save_logs(self, folder: Path) -> None:
        shutil.copytree(self._folder.logs, folder / "logs")

    def _find(self, pattern: str, pod: PodStatus | None = None) -> processes.Process:
        """The one process of this group, or of its pod, whose command line matches."""
        ours = set(subreaper.descendants(int(self._folder.pid.read_text())))
        if pod:
            (log,) = self._folder.logs.glob(f"*.{pod.name}.worker")
            writers = (pid for pid in ours if Path(f"/proc/{pid}/fd/1").resolve() == log.resolve())
            ours = {pid for writer in writers for pid in subreaper.descendants(writer)}
        listed = json.loads(subprocess.check_output([sys.executable, "-ISc", processes.LIST]))
        return processes.the_one(pattern, (each for each in listed if each[0] in ours))

    def _record_statuses(self) -> None:
        written = 0
        while not self._closed.wait(_POLL_SECONDS):
            before, written = written, self._folder.document.stat().st_mtime_ns
            if written != before:
                self._statuses.append(self._group.status())
