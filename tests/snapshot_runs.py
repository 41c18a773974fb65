"""Reads the log of `snapshot_job.py`, and compares it with a run that nothing has disturbed."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from hack.waiting import wait_for

HERE = Path(__file__).parent


class Step(NamedTuple):
    attempt: int
    rank: int
    world_size: int
    pid: int
    number: int
    snapshot_step: int | None
    checksum: int
    some_weights: list[float]


class Run:
    def __init__(self, folder, kind, script="snapshot_job.py"):
        self.folder, self.kind, self.script = Path(folder), kind, script
        for name in {script, "snapshot_job.py"}:
            shutil.copy(HERE / name, folder)
        (self.folder / "log").touch()
        (self.folder / "log").chmod(0o666)

    def command(self, *checkpoints, mount=None, pause=0.02):
        at = mount or self.folder
        return ["python", f"{at}/{self.script}", f"{at}/log", self.kind, str(pause), *checkpoints]

    def steps(self, name="log"):
        lines = (self.folder / name).read_text().splitlines(keepends=True)
        return [Step(*json.loads(line)) for line in lines if line.endswith("\n")]

    def with_snapshot(self, after=0, world_size=0, timeout=120):
        """Wait until a later attempt has a snapshot of its own. Returns each rank's latest step."""

        def latest():
            steps = [
                s for s in self.steps() if s.attempt > after and world_size in (0, s.world_size)
            ]
            steps = [step for step in steps if step.attempt == steps[-1].attempt]
            ranks = {s.rank: s for s in steps if (s.snapshot_step or 0) >= steps[0].number}
            return steps and len(ranks) == steps[0].world_size and [ranks[r] for r in sorted(ranks)]

        return wait_for(latest, f"a snapshot after attempt {after}", timeout, 0.1)

    def redone(self):
        """For each attempt but the first, how many steps it has made again.

        None goes back further than the last snapshot that the one before knew to be whole.
        """
        attempts = {}
        for step in self.steps():
            attempts.setdefault(step.attempt, []).append(step)
        ordered, counts = [attempts[number] for number in sorted(attempts)], []
        for before, after in itertools.pairwise(ordered):
            resumed = after[0].number - 1
            assert resumed >= max(step.snapshot_step or 0 for step in before), after[0]
            counts.append(max(step.number for step in before) - resumed)
        return counts

    def compare(self, world_size, exact=True, env=None):
        """After every step, and so after the last, the weights are those of a plain torchrun."""
        steps = self.steps()
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command += ["--local-addr=127.0.0.1", f"--nproc-per-node={world_size}"]
        command += [self.folder / self.script, self.folder / "undisturbed", self.kind, "0"]
        variables = {"STEPS": str(max(step.number for step in steps)), "GLOO_SOCKET_IFNAME": "lo"}
        (self.folder / "undisturbed").unlink(missing_ok=True)
        subprocess.run(command, env=os.environ | variables | (env or {}), check=True)
        compare(steps, self.steps("undisturbed"), exact)


def compare(steps, undisturbed, exact):
    expected = {step.number: step for step in undisturbed}
    for step in steps:
        if exact:
            assert step.checksum == expected[step.number].checksum, step
        else:
            assert step.some_weights == pytest.approx(expected[step.number].some_weights, abs=1e-4)
