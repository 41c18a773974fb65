"""Benchmarks snapshots on `kc.local`: their overhead, goodput under failures, and restoring."""

import contextlib
import functools
import json
import math
import os
import random
import signal
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import kubecollective as kc
from bench import kept_steps, report
from bench.kept_steps import SETTLING_SECONDS, Window
from bench.output import PROGRAMS
from hack import paths
from hack.waiting import wait_for
from kubecollective_worker.contracts.limits import MIB
from kubecollective_worker.host import subreaper
from kubecollective_worker.host.process import Process

PROGRAM = str(PROGRAMS / "kept_training.py")
#: For 108 MiB of state in each of two ranks.
LAYERS = {"ddp": 9, "fsdp": 18}
MINUTES = int(os.environ.get("BENCH_MINUTES", 10))
RESTORES = 5
#: With this sleep in each step, as for a GPU, the ranks leave the cores idle for most of the time.
WAIT_SECONDS = 0.3
_TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--max-restarts=100"]
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "PET_LOCAL_ADDR": "127.0.0.1"}


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """On the local disk."""
    with tempfile.TemporaryDirectory(prefix="snapshots-", dir=paths.LOCAL) as folder:
        yield Path(folder)


def memory_for(layers: int) -> int:
    """Two snapshots, each with a copy, of half of the state."""
    return (2 * 12 * layers + 8) * MIB * 65 // 64


def job(
    folder: Path, way: str, kind: str, layers: int, preload: bool = True, wait: float = 0
) -> kc.LocalGroup:
    command = ["python", PROGRAM, str(folder), way, kind, str(layers)]
    role = {"replicas": 2, "preload": preload, "command": command}
    role["env"] = [{"name": "WAIT_SECONDS", "value": str(wait)}]
    recovery = {"maxRestarts": 100, "snapshots": {"memory": memory_for(layers)}}
    return kc.local({"workers": [role], "recovery": recovery}, timeout=240, output=None)


@contextlib.contextmanager
def running(folder: Path, command: list[str], **variables: str) -> Iterator[None]:
    with (folder / "output").open("ab") as output:
        process = Process(command, os.environ | _LOOPBACK | variables, output=output)
    try:
        yield
    finally:
        process.stop(0)


def observe(folder: Path, seconds: float, kills: int = 0) -> Window:
    """Let it settle, and then train for so long. Rank 1 is killed once in each minute."""
    first = wait_for(lambda: kept_steps.read(folder), "the first step", 240)[0]
    start, chance = first.began + SETTLING_SECONDS, random.Random(0)
    for minute in range(kills):
        time.sleep(max(start + 60 * minute + chance.uniform(20, 40) - time.time(), 0))
        latest = next(step for step in reversed(kept_steps.read(folder)) if step.rank == 1)
        os.kill(latest.pid, signal.SIGKILL)
    time.sleep(max(start + seconds - time.time(), 0))
    window = Window.of(kept_steps.read(folder), start, start + seconds)
    if window.seconds < seconds - 10:
        raise RuntimeError(f"The training has stopped after {window.seconds:.0f} s.")
    return window


def overhead() -> None:
    for kind, layers in LAYERS.items():
        with scratch() as folder, job(folder, "snapshots", kind, layers):
            window = observe(folder, 90)
        lost = window.lost_seconds(step := window.plain_step)
        share, every = lost / (window.seconds - lost), window.seconds / len(window.saves)
        found = f"{share:.1%}, with a snapshot every {every:.1f} s and steps of {step * 1e3:.0f} ms"
        report.verdict(f"Overhead on {kind}", found, "at most 3%", share <= 0.03)


def with_async_save(every: int, wait: float, seconds: float, kills: int = 0) -> Window:
    with scratch() as folder:
        program = [PROGRAM, str(folder), "async_save", "ddp", str(LAYERS["ddp"]), str(every)]
        with running(folder, [*_TORCHRUN, "--nproc-per-node=2", *program], WAIT_SECONDS=str(wait)):
            return observe(folder, seconds, kills)


def with_torchft(wait: float, seconds: float, kills: int) -> Window:
    packages, port = paths.LOCAL / "torchft", 29510
    lighthouse = [str(packages / "bin/torchft_lighthouse"), f"--bind=127.0.0.1:{port}"]
    lighthouse += ["--min_replicas=2", "--quorum_tick_ms=10", "--heartbeat_timeout_ms=1000"]
    variables = {"PYTHONPATH": str(packages), "TORCHFT_LIGHTHOUSE": f"http://127.0.0.1:{port}"}
    with scratch() as folder, contextlib.ExitStack() as stack:
        stack.enter_context(running(folder, lighthouse, **variables))
        program = [*_TORCHRUN, PROGRAM, str(folder), "torchft", "ddp", str(LAYERS["ddp"])]
        for replica in "01":
            stack.enter_context(
                running(folder, program, REPLICA=replica, WAIT_SECONDS=str(wait), **variables)
            )
        return observe(folder, seconds, kills)


def describe(window: Window, step: float) -> str:
    lost = window.lost_seconds(step)
    return (
        f"goodput {1 - lost / window.seconds:.1%}, {lost:.1f} s lost, steps of {step * 1e3:.0f} ms"
    )


def goodput(wait: float) -> None:
    seconds = 60 * MINUTES
    with scratch() as folder, job(folder, "snapshots", "ddp", LAYERS["ddp"], wait=wait):
        ours = observe(folder, seconds, MINUTES)
    lost, redone = ours.lost_seconds(step := ours.plain_step), ours.redone()
    if len(redone) != MINUTES:
        raise RuntimeError(f"Expected {MINUTES} restarts, and there were {len(redone)}.")
    print(f"With {wait} s of sleep in each step:")
    found = ", ".join(f"{steps} of {interval}" for steps, interval in redone)
    within = all(steps <= interval + 1 for steps, interval in redone)
    report.verdict("Steps redone, of the interval", found, "the interval and one step", within)
    report.verdict(f"{MINUTES} kills", describe(ours, step), "90%", lost <= 0.1 * ours.seconds)

    trial = with_async_save(round(4 / step), wait, 60)
    cost = trial.lost_seconds(trial.plain_step) / len(trial.saves)
    best = math.sqrt(2 * cost * 60)  # Young's interval, for a failure each minute.
    theirs = with_async_save(max(round(best / trial.plain_step), 1), wait, seconds, MINUTES)
    ratio = lost / theirs.lost_seconds(theirs.plain_step)
    found = f"{describe(theirs, theirs.plain_step)}, {cost:.2f} s for a save every {best:.1f} s"
    report.verdict(
        "Beside async_save", f"{found}; ratio {ratio:.3f}", "at most 1/3", ratio <= 1 / 3
    )
    if (paths.LOCAL / "torchft").exists():
        # Its own steps include a quorum and a commit, so they are counted as plain ones.
        theirs = with_torchft(wait, seconds, MINUTES)
        own = f"its own take {theirs.plain_step * 1e3:.0f} ms"
        print(f"       torchft: {describe(theirs, trial.plain_step)}; {own} (no target)")
    else:
        print("       torchft is not installed: run `make torchft`")


def stored_bytes(group: kc.LocalGroup) -> int:
    """The most that any process of the group has in snapshots, as the kernel counts it."""
    most = 0
    for pid in subreaper.descendants(int((group.folder / "pid").read_text())):
        with contextlib.suppress(OSError):
            files = (f for f in Path(f"/proc/{pid}/fd").iterdir() if "snapshot" in os.readlink(f))
            blocks = {stat.st_ino: stat.st_blocks for stat in map(os.stat, files)}
            most = max(most, 512 * sum(blocks.values()))
    return most


def timed(way: str, kind: str, layers: int) -> tuple[dict[str, list[float]], int]:
    """The times of each kind of work, and the most memory that a pod has held."""
    peak = 0

    def times(attempts: int) -> dict[str, list[float]] | None:
        nonlocal peak
        peak = max(peak, stored_bytes(group))
        found: dict[str, list[float]] = defaultdict(list)
        lines = (folder / "times").read_text().splitlines()
        for rank, _, name, seconds in map(json.loads, lines):
            found[name] += [seconds] * (rank == 0)
        return found if sum('"snapshot"' in line for line in lines) >= 2 * attempts else None

    with scratch() as folder:
        (folder / "times").touch()
        with job(folder, way, kind, layers, preload=False) as group:
            for attempt in range(1 + RESTORES * (1 if way == "lose-pod" else 3)):
                if attempt and way != "lose-pod":
                    group.reset()
                found = wait_for(functools.partial(times, attempt + 1), "the snapshots", 300, 1)
            return found, peak


def restore() -> None:
    def compare(measure: str, times: dict[str, list[float]], at_most: float | None = 1) -> None:
        report.compare(measure, times["restore"], "checkpoint.load", times["disk"], at_most)
        report.compare(
            measure, times["restore"], "the same from the page cache", times["cache"], None
        )

    compare("Restoring DDP from the pod's memory", timed("restart", "ddp", LAYERS["ddp"])[0])
    layers = LAYERS["fsdp"]
    small, _ = timed("restart", "fsdp", layers)
    compare("Restoring FSDP2 from the pod's memory", small)
    compare("Restoring FSDP2 from a peer", small | timed("lose-pod", "fsdp", layers)[0], None)
    large, peak = timed("restart", "fsdp", 10 * layers)
    compare("Restoring ten times as much", large)
    for name in ("snapshot", "restore"):
        report.compare(f"A {name} of ten times the state", large[name], "once", small[name], 11)
    bound = memory_for(10 * layers)
    report.verdict(
        "Its memory", f"{peak / MIB:.0f} MiB", f"{bound / MIB:.0f} MiB", 0 < peak <= bound
    )


PARTS: dict[str, Callable[[], None]] = {
    "overhead": overhead,
    "restore": restore,
    "goodput": functools.partial(goodput, WAIT_SECONDS),
    "busy-goodput": functools.partial(goodput, 0),
}


def main(parts: list[str]) -> None:
    if unknown := set(parts) - PARTS.keys():
        sys.exit(f"There is no part {min(unknown)!r}. Choose from: {', '.join(PARTS)}.")
    for part in parts or PARTS:
        PARTS[part]()


if __name__ == "__main__":
    main(sys.argv[1:])
