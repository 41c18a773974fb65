"""`kubectl collective`, through kubectl itself, on one warm group across two nodes."""

import json
import os
import signal
import subprocess
import time

import pytest

import kubecollective as kc
from hack.groups import on_each_node
from hack.waiting import wait_for

TRAIN = """
import os, sys, torch, torch.distributed as dist
from settings import STEP
dist.init_process_group("gloo")
value = torch.tensor(STEP * dist.get_rank())
dist.all_reduce(value)
print(value.item(), sys.argv[1:], os.path.exists("secret.txt"))
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def home(module_namespace):
    return module_namespace


@pytest.fixture(scope="module")
def group(home):
    role = on_each_node({"replicas": 2})
    with kc.create("warm", {"workers": [role]}, home, wait=False, output=None) as group:
        yield group


@pytest.fixture
def start(home, tmp_path):
    processes = []

    def start(*arguments):
        processes.append(
            subprocess.Popen(
                ["kubectl", "collective", "-n", home, *arguments],
                cwd=tmp_path,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
        )
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def plugin(start):
    def run(*arguments, code=0):
        process = start(*arguments)
        out, err = process.communicate(timeout=180)
        assert process.returncode == code, out + err
        assert "Traceback" not in err
        return out if code == 0 else out + err

    return run


def sleepers(group):
    """How many `sleep 617` processes each rank's pod has."""

    def count(ctx):
        import contextlib
        import pathlib

        commands = []
        for file in pathlib.Path("/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                commands.append(file.read_bytes())
        return commands.count(b"sleep\x00617\x00")

    return group.run(count, timeout=60)


def test_wait_shows_progress_until_ready(group, plugin, start):
    out, err = start("wait", "warm", "--timeout=3m").communicate(timeout=200)
    assert out == "warm is Ready: 2 ranks\n"
    assert "Ready (2/2 ranks)" in err.splitlines()[-1]
    assert "never succeeds" in plugin("wait", "warm", "--for=succeeded", code=1)


def test_status_shows_conditions_and_ranks_by_node(group, plugin):
    plugin("wait", "warm")
    status = json.loads(plugin("status", "warm", "-o", "json"))
    rows = [line.split() for line in plugin("status", "warm").splitlines()]
    assert ["Initialized", "True"] in [row[:2] for row in rows]
    pods = status["workers"][0]["pods"]
    assert len({pod["node"] for pod in pods}) == 2
    for pod in pods:
        assert [pod["node"], "worker", str(pod["firstRank"]), pod["name"]] in rows


def test_run_sends_the_folder_and_each_edit(group, plugin, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / ".gitignore").write_text("secret.*")
    (tmp_path / "secret.txt").touch()
    arguments = ["-n", "$HOME; `x`", "a b"]
    for step in (3, 4):
        (tmp_path / "settings.py").write_text(f"STEP = {step}")
        lines = plugin("run", "warm", "--", "python", "train.py", *arguments).splitlines()
        for rank in (0, 1):
            assert f"[rank {rank}] {step} {arguments} False" in lines


def test_run_returns_the_first_exit_code_and_stops_the_rest_without_harm(group, plugin):
    before = group.run(lambda ctx: (ctx.epoch, os.getpid()))
    script = 'if [ "$RANK" = 1 ]; then echo oops >&2; exit 7; fi; sleep 617 & wait'
    output = plugin("run", "warm", "--", "sh", "-c", script, code=7)
    assert output == "[rank 1] oops\nerror: on rank 1, the command ended with exit code 7\n"
    assert sleepers(group) == [0, 0]
    assert "no-such-program" in plugin("run", "warm", "--", "no-such-program", code=127)
    assert group.run(lambda ctx: (ctx.epoch, os.getpid())) == before


def test_run_streams_and_ctrl_c_or_a_timeout_leaves_no_process(group, plugin, start):
    process = start("run", "warm", "-ojson", "--", "sh", "-c", "sleep 617 & echo up; wait")
    assert json.loads(process.stdout.readline())["text"] == "up"
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    assert sleepers(group) == [0, 0]
    assert "timed out" in plugin("run", "warm", "--timeout=1s", "--", "sleep", "617", code=124)
    assert sleepers(group) == [0, 0]


def test_logs_are_by_rank_and_can_be_followed(group, plugin, start):
    group.run(lambda ctx: print(f"old words of {ctx.rank}"))
    expected = {"[rank 0] old words of 0", "[rank 1] old words of 1"}
    wait_for(lambda: expected <= set(plugin("logs", "warm").splitlines()), "both ranks' lines")
    follower = start("logs", "warm", "--rank=1", "--follow")
    for awaited in ("[rank 1] old words of 1\n", "[rank 1] new words\n"):
        for line in iter(follower.stdout.readline, awaited):
            assert line.startswith("[rank 1]")
        group.run(lambda ctx: print("new words"))
    assert "there is no rank 2" in plugin("logs", "warm", "-r2", code=1)


def test_stacks_set_the_straggler_apart(group, plugin):
    def straggle(ctx):
        import torch.distributed as dist

        if ctx.rank == 1:
            time.sleep(600)
        dist.barrier()

    def in_barrier():
        places = json.loads(plugin("stacks", "warm", "-o", "json"))
        inside = [place for place in places if "straggle" in place["stack"]]
        return {tuple(place["ranks"]): "in barrier" in place["stack"] for place in inside}

    future = group.submit(straggle)
    wait_for(lambda: in_barrier() == {(0,): True, (1,): False}, "the ranks to part")
    assert "worker: rank 1  in warm-" in plugin("stacks", "warm")
    future.cancel()


def test_reset_gives_a_new_epoch_on_the_same_pods(group, plugin):
    pods = group.run(lambda ctx: ctx.state.setdefault("pod", os.uname().nodename), timeout=60)
    epoch = json.loads(plugin("reset", "warm", "-o", "json"))["epoch"]
    with pytest.raises(kc.GroupReformed):
        group.run(lambda ctx: None)
    after = group.run(lambda ctx: (ctx.epoch, ctx.state, os.uname().nodename))
    assert after == [(epoch, {}, pod) for pod in pods]


def test_mistakes_get_one_clear_line(group, plugin):
    assert "no CollectiveGroup absent" in plugin("status", "absent", code=1)
    assert "no role 'x', only worker" in plugin("run", "warm", "--role=x", "--", "true", code=1)
    assert "cannot use the kubeconfig" in plugin("status", "warm", "--kubeconfig=absent", code=1)


def test_a_failed_job_ends_wait_and_leaves_its_blame_and_last_words(home, plugin, start):
    role = {"command": ["sh", "-c", "echo last words; exit 3"]}
    kc.create("job", {"workers": [role], "recovery": {"maxRestarts": 0}}, home, wait=False)
    follower = start("logs", "job", "-f")
    assert "| last words" in plugin("wait", "job", "--for=Succeeded", code=1)
    assert "rank 0" in plugin("status", "job").partition("Last failure")[2]
    assert "[rank 0] last words" in follower.communicate(timeout=60)[0]
    with pytest.raises(kc.GroupUnavailable, match="group job has failed"):
        kc.connect("job", home)
