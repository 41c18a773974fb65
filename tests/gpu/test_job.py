"""A job on NCCL that is killed, then times out, and then trains as it does under torchrun."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hack import nccl
from hack.waiting import wait_for
from kubecollective_worker.host import network
from tests.local_groups import gpu_users, start_on_nccl

SCRIPT = str(Path(__file__).with_name("train.py"))


@pytest.fixture(scope="module")
def job(rehearsal):
    """Its last status, each failure on the way, its output, and who was then still on a GPU."""
    command = ["python", SCRIPT, "kill", "timeout"]
    spec = {
        "workers": [{"replicas": 2, "gpu": {"count": 1}, "command": command}],
        "releaseAfterFinishedSeconds": 600,
    }
    lines, failures = [], {}

    def finished():
        status = group.status()
        if status.last_failure:
            failures[status.last_failure.time] = status.last_failure
        return status.completion_time and status

    options = {"host_per_rank": True, "output": lambda _, line: lines.append(line)}
    with start_on_nccl(spec, rehearsal, **options) as group:
        status = wait_for(finished, "the job's end", timeout=300, interval=0.05)
        left = gpu_users(group.folder)
    return status, list(failures.values()), "".join(lines), left


def losses(text):
    return sorted(re.findall(r"(\w+ rank \d step \d) loss (\S+)", text))


def test_it_restarts_with_the_right_blame_and_leaves_the_gpus_free(job):
    status, (killed, timed_out), _, left = job
    assert (status.phase, status.restarts, left) == ("Succeeded", 2, set())
    assert (killed.reason, killed.rank, killed.exit_code) == ("RankDied", 1, 137)
    assert (timed_out.reason, timed_out.rank) == ("Hang", 0)
    assert re.search(r"timed out.* rank 0 at \S*train.py:\d+ in hang$", timed_out.message)


def test_its_ddp_and_fsdp_losses_are_those_of_torchrun(job, rehearsal):
    with network.bound_socket("127.0.0.1") as port:
        options = ["--master-addr=127.0.0.1", f"--master-port={port.getsockname()[1]}"]
        theirs = subprocess.check_output(
            [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *options, SCRIPT],
            env=os.environ | nccl.torchrun_variables(2, rehearsal, host_per_rank=True),
            text=True,
            timeout=240,
        )
    assert len(losses(theirs)) == 20
    assert losses(job[2]) == losses(theirs)


UNCONNECTED = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("nccl")
model = torch.nn.Linear(1, 1).cuda()
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
    dist.all_reduce(model.bias.data)
    if dist.get_rank() == 1:
        os._exit(0)
elif dist.get_rank() == 1:
    time.sleep(600)
torch.nn.parallel.DistributedDataParallel(model)
"""


@pytest.mark.gpu
def test_a_rank_that_never_connects_and_one_that_exits_early_are_named(rehearsal):
    role = {"replicas": 2, "gpu": {"count": 1}, "command": ["python", "-c", UNCONNECTED]}
    spec = {"workers": [role], "recovery": {"hangTimeoutSeconds": 4, "maxRestarts": 1}}
    with start_on_nccl(spec, rehearsal, host_per_rank=True) as group:
        wait_for(lambda: group.status().phase == "Failed", "both failures", timeout=120)
        found = {(failure.reason, failure.rank) for failure in group.status().failures}
    assert found == {("Hang", 1), ("ExitedEarly", 1)}


DESERTED = """
import os, sys, torch, torch.distributed as dist
dist.init_process_group("nccl")
for step in range(100):
    if (step, dist.get_rank()) == (10, 2):
        os._exit(0)
    dist.all_reduce(total := torch.ones(1024).cuda())
    if total.min() != 3:
        open(sys.argv[1], "w")
"""


@pytest.mark.gpu
def test_a_script_never_goes_on_with_the_result_of_a_failed_collective(rehearsal, tmp_path):
    command = ["python", "-c", DESERTED, str(tmp_path / "wrong")]
    role = {"replicas": 3, "gpu": {"count": 1}, "command": command}
    spec = {"workers": [role], "recovery": {"maxRestarts": 0}}
    with start_on_nccl(spec, rehearsal, host_per_rank=True) as group:
        wait_for(lambda: group.status().phase == "Failed", "the failure", timeout=120)
    assert not (tmp_path / "wrong").exists()
