"""Real ranks whose faults mislead: the right one is named, and wrong values stop the group."""

import re
import subprocess
from pathlib import Path

import pytest

import kubecollective as kc
from hack.waiting import wait_for
from tests.local_groups import RoleUnderTest, plugin, start_on_nccl

SCRIPT = Path(__file__).with_name("blamed_job.py")
STUCK = r"rank 1 at \S*blamed_job.py:\d+ in stuck$"
#: For each fault of the script: the reason, the exit code and the message. The last ends the job.
FAULTS = {
    "never-imports-torch": ("Hang", None, f"init_process_group has waited .*{STUCK}"),
    "skips-new-group": ("Hang", None, f"new_group has waited .*{STUCK}"),
    "raises": ("NonZeroExit", 1, r"with 1, after ConnectionResetError: \[Errno 104\]"),
    "is-slow-to-exit": ("NonZeroExit", 7, "with 7$"),
    "loses-its-storage": ("NonZeroExit", 42, "with 42$"),
}
ACTOR = """
import pathlib, time

class Actor:
    def __init__(self, ctx):
        if ctx.rank == 1 and not (tried := pathlib.Path(__file__).with_name("tried")).exists():
            tried.touch()
            time.sleep(600)
"""


def start(backend, role, recovery, **options):
    spec = {"workers": [{"replicas": 2, **role}], "recovery": {"maxRestarts": 9, **recovery}}
    if backend == "gloo":
        return kc.local(spec, timeout=240, **options)
    spec["workers"][0]["gpu"] = {"count": 1}
    return start_on_nccl(spec, host_per_rank=True, **options)


@pytest.mark.parametrize(
    ("backend", "faults"),
    [
        ("gloo", ["never-imports-torch", "loses-its-storage"]),
        pytest.param("gloo", list(FAULTS)[1:], marks=pytest.mark.slow),
        pytest.param("nccl", [f for f in FAULTS if "slow" not in f], marks=pytest.mark.slow),
    ],
    ids=["gloo", "gloo, more", "nccl"],
)
def test_a_job_names_the_rank_at_fault_and_its_fatal_exit_code_holds(backend, faults):
    def next_failure():
        return (found := group.status().last_failure) and found.time != failed_at and found

    role = {"command": ["python", str(SCRIPT), *faults]}
    recovery = {"failOnExitCodes": [42], "hangTimeoutSeconds": 12}
    failed_at = None
    with start(backend, role, recovery, output=lambda *_: None) as group:
        for fault in faults:
            failure, (reason, code, words) = wait_for(next_failure, fault, 150), FAULTS[fault]
            assert (failure.reason, failure.rank, failure.exit_code) == (reason, 1, code), failure
            assert re.search(words, failure.message)
            failed_at = failure.time
        status = group.status()
        assert (status.phase, status.restarts) == ("Failed", len(faults) - 1)


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.slow)])
def test_a_warm_group_names_a_stuck_rank_and_stalls_on_wrong_values(backend, tmp_path, monkeypatch):
    def skip_new_group(ctx):
        import time

        import torch

        time.sleep(600) if ctx.rank == 1 else torch.distributed.new_group()

    def corrupt_one_large_sum(_):
        import torch.distributed as dist

        def all_reduce(values, **options):
            honest(values, **options)
            if values.numel() > 100:
                dist.all_reduce, values[5] = honest, float("nan")

        honest, dist.all_reduce = dist.all_reduce, all_reduce

    (tmp_path / "stuck.py").write_text(ACTOR)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with start(backend, {"actor": "stuck:Actor"}, {"hangTimeoutSeconds": 4}) as group:
        failure = group.wait(timeout=240).last_failure
        assert (failure.reason, failure.rank) == ("Hang", 1)
        assert re.search(r"after the others: rank 1 at \S*stuck.py:8 in __init__$", failure.message)

        workers = RoleUnderTest(group)
        with pytest.raises(kc.RankError if backend == "gloo" else kc.GroupReformed):
            group.run(skip_new_group, timeout=120)
        lost = set() if backend == "gloo" else None
        failure = workers.healed("Hang", rank=1, lost=lost, notified=True)
        assert re.search(r"new_group has waited .* in skip_new_group$", failure.message)

        workers = RoleUnderTest(group)
        group.rank(1).run(corrupt_one_large_sum)
        with pytest.raises(subprocess.CalledProcessError):
            plugin(group, "check", "--max-bytes=4096")
        failure = workers.wait_for_failure("WrongValues")
        assert (failure.rank, failure.node) == (1, workers.before.workers[0].pods[1].node)
        assert "the all-reduce gave nan at index 5, not 2.0" in failure.message
        stalled = wait_for(lambda: group.status().condition("Stalled"), "the group to stall")
        assert (stalled.status, stalled.reason) == ("True", "WrongValues")
