"""Jobs whose command is a launcher, or hides one."""

import pytest

import kubecollective as kc
from hack.waiting import wait_for

SCRIPT = """
import sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
# One write: under torchrun, two unbuffered processes share a file.
sys.stdout.write(f"{sys.argv[1]} trained with {int(total)}\\n")
"""


@pytest.fixture
def finish(tmp_path, monkeypatch):
    """Runs a job of these roles, and returns its last status and what its scripts have said."""
    (tmp_path / "train.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)

    def run(*roles, lines_expected):
        def said():
            return sorted(line.strip() for line in lines if "trained with" in line)

        lines = []
        spec = {"workers": list(roles), "releaseAfterFinishedSeconds": 600}
        with kc.local(spec, timeout=240, output=lambda _, line: lines.append(line)) as group:
            status = wait_for(lambda: (s := group.status()).completion_time and s, "the end", 240)
            wait_for(lambda: len(said()) >= lines_expected, "the output")
        return status, said()

    return run


def test_torchrun_gives_the_roles_world_and_one_that_a_shell_hides_is_reported(finish):
    launch = "torchrun --standalone --nproc-per-node={} train.py {}".format
    status, said = finish(
        {"role": "direct", "ranksPerPod": 2, "command": launch(2, "direct").split()},
        {"role": "hidden", "command": ["sh", "-c", launch(2, "hidden")]},
        lines_expected=4,
    )
    assert said == ["direct trained with 2"] * 2 + ["hidden trained with 2"] * 2
    assert (status.phase, status.restarts) == ("Succeeded", 0)
    wrong = status.condition("WrongWorld")
    assert wrong.message.startswith(
        "Role hidden: a process of rank 0 of 1 has joined another world"
    )
    assert "WrongWorld" in status.condition("Succeeded").message


@pytest.mark.slow
def test_copies_that_each_have_the_roles_size_are_reported(finish):
    command = ["sh", "-c", "torchrun --standalone --nproc-per-node=2 train.py copy"]
    status, said = finish({"ranksPerPod": 2, "command": command}, lines_expected=4)
    assert said == ["copy trained with 2"] * 4
    assert status.condition("WrongWorld").status == "True"


@pytest.mark.slow
def test_accelerate_on_cpus_and_a_world_that_is_meant_are_not_reported(finish):
    accelerate = "accelerate launch --cpu --num_processes=2 --main_process_port=1 train.py ours"
    status, said = finish(
        {"role": "ours", "replicas": 2, "command": accelerate.split()},
        {
            "role": "own",
            "ranksPerPod": 2,
            "defaultProcessGroup": False,
            "command": ["torchrun", "--standalone", "train.py", "own"],
        },
        lines_expected=4,
    )
    assert said == ["ours trained with 2"] * 2 + ["own trained with 1"] * 2
    assert (status.phase, status.condition("WrongWorld")) == ("Succeeded", None)


@pytest.mark.slow
def test_a_launcher_that_asks_for_other_ranks_fails_the_job_at_once(finish):
    role = {"ranksPerPod": 2, "command": ["torchrun", "--nproc-per-node=3", "train.py", "x"]}
    status, said = finish(role, lines_expected=0)
    assert (status.phase, status.restarts, status.last_failure.rank, said) == (
        "Failed",
        0,
        None,
        [],
    )
    stalled = status.condition("Stalled")
    assert stalled.reason == "WrongLauncher"
    assert stalled.message.endswith(": python train.py x")
