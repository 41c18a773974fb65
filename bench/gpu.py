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
from bench.output import PROGRAMS, gaps_after_kills, printed_in_order
from hack import isolated, nccl

KILLS = 5
_STANDBY_SECONDS = 10
_REHEARSAL = not nccl.gpu_count()
_SHARED = nccl.gpu_count() < 2
_STEPS, _KILLED = ((PROGRAMS / name).read_text() for name in ("ddp_steps.py", "killed.py"))


def torchrun(ranks: int, program: str, *arguments: str) -> str:
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", "--no-python"]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--max-restarts={KILLS}", *options]
    return subprocess.check_output(
        [*launcher, sys.executable, "-c", program, *arguments],
        env=os.environ | nccl.torchrun_variables(ranks, _REHEARSAL, host_per_rank=_SHARED),
        text=True,
    )


def start(ranks: int, lines: list[str], **fields: Any) -> kc.LocalGroup:
    spec = {
        "workers": [{"replicas": ranks, "gpu": {"count": 1}, **fields}],
        "recovery": {"maxRestarts": KILLS},
    }
    with mock.patch.dict(os.environ, nccl.variables(ranks, _REHEARSAL, host_per_rank=_SHARED)):
        return kc.local(spec, output=lambda _, line: lines.append(line))


def steps_beside_torchrun(
    measure: str, ranks: int, ours: Callable[[int, list[str], str], object]
) -> None:
    lines: list[str] = []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        theirs = pool.submit(torchrun, ranks, _STEPS, "1", folder)
        ours(ranks, lines, folder)
        steps = [printed_in_order("step", text) for text in ("".join(lines), theirs.result())]
        report.compare_in_pairs(measure, steps[0], "torchrun", steps[1], 1.01)


def as_command(ranks: int, lines: list[str], folder: str) -> None:
    with start(ranks, lines, command=["python", "-c", _STEPS, "0", folder]) as job:
        job.wait("Succeeded")


def through_run(ranks: int, lines: list[str], folder: str) -> None:
    with start(ranks, lines) as group:
        warm.run_program(group, _STEPS, "0", folder)


def main() -> None:
    isolated.ensure("bench.gpu")
    # torchrun gives each of several ranks one thread, so ours get the same.
    os.environ |= {"BENCH_BACKEND": "nccl", "OMP_NUM_THREADS": "1"}
    if _REHEARSAL:
        print("This host has no GPU. These figures are of a rehearsal, and say nothing of NCCL.")
    steps_beside_torchrun("DDP step, as command", 2, as_command)
    steps_beside_torchrun("DDP step, through run", 2, through_run)
    # With no other rank to wait for, the CPU limits so small a step, and any cost of ours shows.
    steps_beside_torchrun("DDP step, of one rank", 1, as_command)
    theirs = gaps_after_kills(torchrun(2, _KILLED, str(KILLS), "1"), KILLS)
    with start(2, []) as group:
        kills = [warm.kill_rank(group, _STANDBY_SECONDS) for _ in range(KILLS)]
    ours = [healed - killed for killed, healed in kills]
    report.compare("SIGKILL to all-reduce, warm", ours, "torchrun", theirs, 1 / 2)


if __name__ == "__main__":
    main()
