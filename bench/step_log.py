"""A folder that pods share, and the steps that `programs/logged_steps.py` has written into it."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from bench.output import PROGRAMS
from hack import paths
from hack.waiting import wait_for

SCRIPT = PROGRAMS / "logged_steps.py"
MOUNT = "/shared"


class Line(NamedTuple):
    kind: str
    attempt: int
    rank: int
    world_size: int
    time: float
    pid: int
    preloaded: bool


class StepLog:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lines: list[Line] = []
        self._read = 0
        (folder / "steps").touch()
        (folder / "steps").chmod(0o666)
        shutil.copy(SCRIPT, folder)

    @property
    def pod_spec(self) -> dict[str, Any]:
        """Mounts the folder on the local cluster, whose nodes all see this host's files."""
        volume = {"name": "shared", "hostPath": {"path": str(self.folder), "type": "Directory"}}
        mounts = [{"name": "shared", "mountPath": MOUNT}]
        return {"volumes": [volume], "containers": [{"name": "worker", "volumeMounts": mounts}]}

    def role(self, **fields: Any) -> dict[str, Any]:
        """A role that runs the script on that cluster."""
        command = ["python", f"{MOUNT}/{SCRIPT.name}", MOUNT]
        return {"command": command, "template": {"spec": self.pod_spec}, **fields}

    def lines(self) -> list[Line]:
        with (self.folder / "steps").open("rb") as file:
            file.seek(self._read)
            whole = [line for line in file if line.endswith(b"\n")]
        self._read += sum(map(len, whole))
        self._lines += (Line(*json.loads(line)) for line in whole)
        return self._lines

    def attempt(self, after: int = 0, world_size: int = 0, timeout: float = 180) -> list[Line]:
        """Wait for a later attempt, of that size if given, and return each rank's first step."""

        def first_steps() -> list[Line] | None:
            found: dict[int, dict[int, Line]] = {}
            for line in self.lines():
                if (
                    line.kind == "step"
                    and line.attempt > after
                    and world_size in (0, line.world_size)
                ):
                    ranks = found.setdefault(line.attempt, {})
                    ranks.setdefault(line.rank, line)
                    if len(ranks) == line.world_size:
                        return [ranks[rank] for rank in sorted(ranks)]
            return None

        return wait_for(first_steps, f"a step after attempt {after}", timeout, 0.25)

    def pause_before(self, first_steps: list[Line]) -> float:
        """The seconds from the last step of any earlier attempt until all ranks had made these."""
        attempt = first_steps[0].attempt
        earlier = (line for line in self.lines() if line.kind == "step" and line.attempt < attempt)
        return max(line.time for line in first_steps) - max(line.time for line in earlier)

    def overlaps(self) -> list[Line]:
        """The lines that an attempt has written after a later attempt's first."""
        latest, late = 0, []
        for line in self.lines():
            late += [line] * (line.attempt < latest)
            latest = max(latest, line.attempt)
        return late


@contextmanager
def step_log() -> Iterator[StepLog]:
    """In the checkout, because each node of the local cluster has a /tmp of its own."""
    with tempfile.TemporaryDirectory(prefix="steps-", dir=paths.LOCAL) as folder:
        Path(folder).chmod(0o777)
        yield StepLog(Path(folder))
