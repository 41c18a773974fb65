"""Benchmarks the time from saving an edit to its first line under `run`, against torchrun."""

import re
import subprocess
import tempfile
import time
from pathlib import Path

from bench import report
from bench.output import PROGRAMS
from hack.cluster import running_cluster
from hack.groups import AppliedGroup, applied

ROUNDS = 5
RANKS = 2
TARGET_SECONDS, TARGET_RATIO = 1.0, 1 / 8
PROGRAM = (PROGRAMS / "edited.py").read_text()
#: Times torchrun within the pod, so that it is not charged for `kubectl exec`.
_TORCHRUN = f"""
printf %s "$1" > /tmp/train.py; date +%s.%N
exec torchrun --standalone --nproc-per-node={RANKS} /tmp/train.py
"""


def edited(number: int) -> str:
    return PROGRAM.replace("edit 0", f"edit {number}")


def run_edit(group: AppliedGroup, folder: Path, number: int) -> float:
    """Seconds from saving the script until the user has seen the new line of every rank."""
    command = ["kubectl", "collective", "run", group.name, "-n", group.namespace]
    start = time.time()
    (folder / "train.py").write_text(edited(number))
    with subprocess.Popen(
        [*command, "--", "python", "train.py"], cwd=folder, stdout=subprocess.PIPE, text=True
    ) as plugin:
        seen = [time.time() for line in plugin.stdout or () if f"edit {number} on rank" in line]
    if plugin.returncode or len(seen) != RANKS:
        raise RuntimeError(f"{len(seen)} ranks ran edit {number}; exit code {plugin.returncode}")
    return seen[-1] - start


def torchrun_edit(group: AppliedGroup, pod: str, number: int) -> float:
    output = group.exec(pod, "sh", "-c", _TORCHRUN, "sh", edited(number))
    times = re.findall(rf"edit {number} on rank \d+ at (\d+\.\d+)", output)
    if len(times) != RANKS:
        raise RuntimeError(f"torchrun did not run edit {number} on each rank:\n{output}")
    return max(map(float, times)) - float(output.split()[0])


def main() -> None:
    spec = {"workers": [{"ranksPerPod": RANKS, "preload": True}]}
    with (
        running_cluster() as cluster,
        cluster.namespace("bench") as namespace,
        applied(cluster, namespace, "edit", spec) as group,
        tempfile.TemporaryDirectory() as folder,
    ):
        pod = group.wait_ready().workers[0].pods[0].name
        run_edit(group, Path(folder), 0)  # The first start is cold, and notes the imports.
        cold = torchrun_edit(group, pod, 0)  # Not counted: it shares the CPU with the preloading.
        ours: list[float] = []
        theirs: list[float] = []
        for number in range(1, ROUNDS + 1):
            # The time for an edit. Preloading ends within it, and so does not slow torchrun down.
            time.sleep(1.5 * (theirs[-1] if theirs else cold))
            theirs.append(torchrun_edit(group, pod, number))
            ours.append(run_edit(group, Path(folder), number))
    measure = "Saving an edit, to the first line after the imports"
    report.compare(measure, ours, "torchrun", theirs, TARGET_RATIO)
    report.bound(measure, ours, TARGET_SECONDS)


if __name__ == "__main__":
    main()
