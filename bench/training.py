"""Benchmarks what is seen of a job against the truth, and what seeing it costs."""

import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import kubecollective as kc
from bench import report, warm
from bench.output import PROGRAMS, printed_in_order
from hack import isolated
from hack.waiting import wait_for
from kubecollective.api import GroupStatus, Straggler
from kubecollective.api.times import seconds

RUNS = 20
NAMED_SECONDS = 15
HEALTHY_SECONDS = 15
KILLS = 3
QUIET_SECONDS = 180


class Step(NamedTuple):
    number: int
    began: float
    ended: float


def kept_seconds(steps: Sequence[Step]) -> float:
    """The time in the last run of each step."""
    return sum(step.ended - step.began for step in {s.number: s for s in steps}.values())


def lost_seconds(steps: Sequence[Step]) -> list[float]:
    """For each restart, the time from the end of the last kept step to the start of the next."""
    ends, lost = {steps[0].number: steps[0].ended}, []
    for before, step in itertools.pairwise(steps):
        if step.number != before.number + 1:
            lost.append(step.began - ends[step.number - 1])
        ends[step.number] = step.ended
    return lost


@contextlib.contextmanager
def job() -> Iterator[tuple[kc.Group, Path]]:
    with tempfile.TemporaryDirectory() as name:
        command = [sys.executable, str(PROGRAMS / "timed_training.py"), name]
        spec = {
            "env": [{"name": "OMP_NUM_THREADS", "value": "1"}],
            "workers": [{"replicas": 2, "command": command}],
            "recovery": {"maxRestarts": KILLS},
            "releaseAfterFinishedSeconds": 600,
        }
        with kc.local(spec, output=None) as group:
            wait_for(lambda: group.status().progress, "the first steps", timeout=120)
            yield group, Path(name)


def straggler_within(group: kc.Group, limit: float) -> tuple[Straggler | None, float]:
    start = time.monotonic()
    while (waited := time.monotonic() - start) < limit:
        if (progress := group.status().progress) and progress.straggler:
            return progress.straggler, waited
        time.sleep(0.2)
    return None, waited


def stragglers() -> None:
    """Healthy and slow runs take turns in one job. Each begins at another point of the clock."""
    accused, times, lines, slowdowns = 0, [], 0, []
    with job() as (group, folder):
        for run in range(RUNS):
            accused += straggler_within(group, HEALTHY_SECONDS + run / 5)[0] is not None
            (folder / f"slow.{run % 2}").touch()
            found, waited = straggler_within(group, 2 * NAMED_SECONDS)
            if found and found.rank == run % 2:
                times.append(waited)
                lines += (found.at or "").startswith("timed_training.py:")
                slowdowns.append(found.slowdown_percent)
            (folder / f"slow.{run % 2}").unlink()
            wait_for(lambda: not straggler_within(group, 0.1)[0], "the straggler's end")
    in_time = sum(waited <= NAMED_SECONDS for waited in times)
    figures = f"{in_time} of {RUNS}; {report.summary(times)}; with a line in {lines}"
    figures += f"; slowdowns {min(slowdowns)}% to {max(slowdowns)}%"
    report.verdict("A rank made 20% slower, named in 15 s", figures, "19 of 20", in_time >= 19)
    report.verdict("Healthy runs with a rank accused", f"{accused} of {RUNS}", "none", not accused)


def accounting() -> None:
    with job() as (group, folder):
        versions: list[GroupStatus] = [group.status()]
        for _ in range(QUIET_SECONDS * 2):
            time.sleep(0.5)
            versions += [status] if (status := group.status()) != versions[-1] else []
        writes, most = len(versions) - 1, QUIET_SECONDS // 60
        found = f"{writes} in {QUIET_SECONDS} s"
        report.verdict("A running job's status writes", found, "one a minute", writes <= most)
        for kill in range(1, KILLS + 1):
            (folder / "kill").touch()
            wait_for(lambda: group.status().restarts == kill, "the restart")  # noqa: B023
            time.sleep(20)
        (folder / "finish").touch()
        status = group.wait("Succeeded", timeout=120)
        rows = map(str.split, (folder / "steps").read_text().splitlines())
        steps = [Step(int(number), float(began), float(ended)) for number, began, ended in rows]
    assert status.history and status.progress and status.progress.goodput_percent
    length = seconds(status.history.attempts[-1].end_time) - seconds(status.history.start_time)
    ours, truth = status.progress.goodput_percent, 100 * kept_seconds(steps) / length
    found = f"{ours}%; the script's own clock {truth:.1f}%"
    report.verdict("Goodput", found, "within 2 points", abs(ours - truth) <= 2)
    reported = [failure.lost_seconds or 0.0 for failure in reversed(status.failures)]
    pairs = list(zip(reported, lost_seconds(steps), strict=True))
    found = "; ".join(f"{ours:.1f} s, by its own clock {truth:.1f} s" for ours, truth in pairs)
    report.verdict("Lost seconds", found, "within 1 s", all(abs(a - b) <= 1 for a, b in pairs))


def _under_torchrun(command: list[str], variables: dict[str, str]) -> str:
    options = ["--standalone", "--local-addr=127.0.0.1", "--no-python"]
    return subprocess.check_output(
        [sys.executable, "-m", "torch.distributed.run", *options, *command],
        env=os.environ | variables | {"GLOO_SOCKET_IFNAME": "lo"},
        text=True,
    )


def _one_rank(
    role: dict[str, object], variables: dict[str, str], lines: list[str]
) -> kc.LocalGroup:
    env = [{"name": name, "value": value} for name, value in variables.items()]
    return kc.local({"env": env, "workers": [role]}, output=lambda _, line: lines.append(line))


def _as_job(command: list[str], variables: dict[str, str]) -> str:
    lines: list[str] = []
    with _one_rank({"command": command}, variables, lines) as group:
        group.wait("Succeeded")
    return "".join(lines)


def _through_run(command: list[str], variables: dict[str, str]) -> str:
    _, script, *arguments = command
    lines: list[str] = []
    with _one_rank({}, variables, lines) as group:
        warm.run_program(group, Path(script).read_text(), *arguments)
    return "".join(lines)


def lone_steps(
    launch: Callable[[list[str], dict[str, str]], str], width: int, turns: int
) -> tuple[list[float], list[float]]:
    """One rank's mean step in each turn: under `launch`, and under torchrun."""
    variables = {"BENCH_WIDTH": str(width), "BENCH_TURNS": str(turns), "OMP_NUM_THREADS": "1"}
    script = [sys.executable, str(PROGRAMS / "ddp_steps.py")]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        theirs = pool.submit(_under_torchrun, [*script, "1", folder], variables)
        ours = launch([*script, "0", folder], variables)
        return printed_in_order("step", ours), printed_in_order("step", theirs.result())


def cost() -> None:
    """One rank leaves a core to all else, so its steps vary far less than those of bench.jobs."""
    launchers = {
        "DDP step of one rank, as command": _as_job,
        "The same, through run": _through_run,
        "The same under torchrun, as a control": _under_torchrun,
    }
    for measure, launch in launchers.items():
        ours, theirs = lone_steps(launch, width=1024, turns=120)
        report.compare_in_pairs(measure, ours, "torchrun", theirs, 1.01)
    ours, theirs = lone_steps(_as_job, width=16, turns=30)
    report.compare("The first, with a tiny model", ours, "torchrun", theirs, None)


if __name__ == "__main__":
    isolated.ensure("bench.training")
    parts = {part.__name__: part for part in (stragglers, accounting, cost)}
    for name in sys.argv[1:] or parts:
        parts[name]()
