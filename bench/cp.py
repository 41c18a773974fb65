"""Benchmarks `kubectl collective cp` against `kubectl cp`: time, and peak memory.

The variable ROUNDS sets how often each copies the large file, which takes about 30 s a round.
"""

import filecmp
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

from bench import report
from hack.cluster import running_cluster
from hack.groups import AppliedGroup, applied

MIB = 1 << 20
LARGE, SMALL = 1024 * MIB, 32 * MIB
ROUNDS = int(os.environ.get("ROUNDS", "3"))
#: Memory counts as flat if the large file takes at most so much more than the small one.
MOST_GROWTH = 16 * MIB
#: On a volume of the pod.
REMOTE = "/tmp/ray/copy"

#: Prints the peak memory of the process whose command line has a text, and starts a new peak.
_TAKE_PEAK = """
import os, pathlib
for process in pathlib.Path("/proc").glob("[0-9]*"):
    if process.name != str(os.getpid()) and {text!r} in (process / "cmdline").read_text():
        print((process / "status").read_text())
        (process / "clear_refs").write_text("5")
"""


def peak(status: str) -> int:
    return max(map(int, re.findall(r"VmHWM:\s+(\d+) kB", status)), default=0) * 1024


def timed(*command: str) -> tuple[float, int]:
    """The seconds and the peak memory of a command. `wait4` would report this process's peak."""
    os.sync()
    start, most = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            most = max(most, peak(Path(f"/proc/{process.pid}/status").read_text()))
            time.sleep(0.02)
    if process.returncode:
        raise RuntimeError(f"{command} has failed.")
    return time.perf_counter() - start, most


class Copies:
    def __init__(self, group: AppliedGroup, folder: Path) -> None:
        self._group = group
        self._source, self._copy = folder / "source", folder / "copy"
        self._head, self._worker = (
            group.pods(k)[0]["metadata"]["name"] for k in ("head", "worker")
        )

    def make_source(self, size: int) -> None:
        with self._source.open("wb") as file:
            for _ in range(size // MIB):
                file.write(os.urandom(MIB))

    def there_and_back(self, ours: bool) -> tuple[float, float, int]:
        """The seconds of the upload and of the download, and the client's peak memory."""
        namespace = f"-n={self._group.namespace}"
        if ours:
            cp, remote = ("kubectl", "collective", "cp", namespace), f"{self._group.name}:{REMOTE}"
        else:
            cp, remote = ("kubectl", "cp", namespace, "-c=worker"), f"{self._worker}:{REMOTE}"
        up, up_peak = timed(*cp, str(self._source), remote)
        down, down_peak = timed(*cp, remote, str(self._copy))
        if not filecmp.cmp(self._source, self._copy, shallow=False):
            raise RuntimeError(f"{cp} has changed the file.")
        self._copy.unlink()
        self._group.exec(self._worker, "rm", REMOTE)
        return up, down, max(up_peak, down_peak)

    def take_peaks(self) -> dict[str, int]:
        """The peak memory of the pods' processes since the last call."""
        processes = {
            "coordinator": (self._head, "coordinator", "entry.py\0coordinator"),
            "agent": (self._worker, "worker", "ray::Agent"),
        }
        peaks = {}
        for name, (pod, container, text) in processes.items():
            script = _TAKE_PEAK.format(text=text)
            peaks[name] = peak(self._group.exec(pod, "python", "-c", script, container=container))
            if not peaks[name]:
                raise RuntimeError(f"The {name}'s process was not found.")
        return peaks


def main() -> None:
    with (
        running_cluster() as cluster,
        cluster.namespace("bench") as namespace,
        applied(cluster, namespace, "copies", {"workers": [{}]}) as group,
        tempfile.TemporaryDirectory() as folder,
    ):
        os.environ.update(cluster.environment)
        group.wait_ready()
        copies = Copies(group, Path(folder))
        copies.make_source(SMALL)
        copies.take_peaks()
        small = {"client": copies.there_and_back(ours=True)[2], **copies.take_peaks()}
        copies.make_source(LARGE)
        rounds = [
            (*copies.there_and_back(True), *copies.there_and_back(False)) for _ in range(ROUNDS)
        ]
        up, down, client, their_up, their_down, their_client = zip(*rounds, strict=True)
        large = {"client": max(client), **copies.take_peaks()}
    report.compare("cp of 1 GiB to a pod", up, "kubectl cp", their_up, 1)
    report.compare("cp of 1 GiB from a pod", down, "kubectl cp", their_down, 1)
    for name in large:
        report.verdict(
            f"Peak memory of the {name}",
            f"{large[name] / MIB:.0f} MiB; for a file of 32 MiB, {small[name] / MIB:.0f} MiB",
            f"at most {MOST_GROWTH // MIB} MiB more",
            large[name] - small[name] <= MOST_GROWTH,
        )
    print(f"       Peak memory of kubectl cp: {max(their_client) / MIB:.0f} MiB (no target)")


if __name__ == "__main__":
    main()
