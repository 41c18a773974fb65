"""Benchmarks NCCL on this host against torchrun: DDP's step time, and a warm group's recovery.

With one GPU the two ranks share it, under both launchers. With none this is a rehearsal, which
only shows that the benchmark works.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import kubecollective as kc
from bench import report, warm
from bench.output import PROGRAMS, gaps_after_kills, printed_times
from hack import isolated, nccl

KILLS = 5
_STANDBY_SECONDS = 10
_REHEARSAL = not nccl.gpu_count()
_SHARED = nccl.gpu_count() < 2
_STEPS, _KILLED = ((PROGRAMS / name).read_text() for name in ("ddp_steps.py", "killed.py"))


def torchrun(program: str, *arguments: str) -> str:
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--no-python"]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--max-restarts={KILLS}", *options]
    return subprocess.check_output(
        [*launcher, sys.executable, "-c", program, *arguments],
        env=os.environ | nccl.torchrun_variables(2, _REHEARSAL, host_per_rank=_SHARED),
        text=True,
    )


def start(lines: list[str], **fields: Any) -> kc.LocalGroup:
    spec = {
        "workers": [{"replicas": 2, "gpu": {"count": 1}, **fields}],
        "recovery": {"maxRestarts": KILLS},
    }
    with mock.patch.dict(os.environ, nccl.variables(2, _REHEARSAL, host_per_rank=_SHARED)):
        return kc.local(spec, output=lambda _, line: lines.append(line))


def steps_beside_torchrun(measure: str, ours: Callable[[list[str], str], object]) -> None:
    lines: list[str] = []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        theirs = pool.submit(torchrun, _STEPS, "1", folder)
        ours(lines, folder)
        steps = printed_times("step", "".join(lines))
        report.compare(measure, steps, "torchrun", printed_times("step", theirs.result()), 1.02)


def as_command(lines: list[str], folder: str) -> None:
    with start(lines, command=["python", "-c", _STEPS, "0", folder]) as job:
        job.wait("Succeeded")


def through_run(lines: list[str], folder: str) -> None:
    with start(lines) as group:
        warm.run_program(group, _STEPS, "0", folder)


def main() -> None:
    isolated.ensure("bench.gpu")
    # torchrun gives each of several ranks one thread, so ours get the same.
    os.environ |= {"BENCH_BACKEND": "nccl", "OMP_NUM_THREADS": "1"}
    if _REHEARSAL:
        print("This host has no GPU. These figures are of a rehearsal, and say nothing of NCCL.")
    steps_beside_torchrun("DDP step, as command", as_command)
    steps_beside_torchrun("DDP step, through run", through_run)
    theirs = gaps_after_kills(torchrun(_KILLED, str(KILLS), "1"), KILLS)
    with start([]) as group:
        kills = [warm.kill_rank(group, _STANDBY_SECONDS) for _ in range(KILLS)]
    ours = [healed - killed for killed, healed in kills]
    report.compare("SIGKILL to all-reduce, warm", ours, "torchrun", theirs, 1 / 2)


if __name__ == "__main__":
    main()
