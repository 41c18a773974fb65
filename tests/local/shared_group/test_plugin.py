"""The plugin's commands that need only a coordinator. tests/e2e has those that need Kubernetes."""

import contextlib
import json
import os
import signal
import time

import pytest

import kubecollective as kc
from hack.waiting import wait_for
from tests.local_groups import processes
from tests.plugin_processes import Plugin


@pytest.fixture
def plugin(local_group, tmp_path):
    with contextlib.closing(Plugin(["kubectl-collective"], tmp_path)) as plugin:
        yield plugin


@pytest.fixture
def sleepers(local_group):
    """Counts the group's `sleep 617` processes."""
    return lambda: list(processes(local_group.folder).values()).count("sleep 617")


def test_run_returns_the_first_exit_code_and_stops_the_rest_without_harm(group, plugin, sleepers):
    before = group.run(lambda ctx: (ctx.epoch, os.getpid()))
    script = 'if [ "$RANK" = 1 ]; then echo oops >&2; exit 7; fi; sleep 617 & wait'
    output = plugin("run", "warm", "--", "sh", "-c", script, code=7)
    assert output == "[rank 1] oops\nerror: on rank 1, the command ended with exit code 7\n"
    assert sleepers() == 0
    assert "no-such-program" in plugin("run", "warm", "--", "no-such-program", code=127)
    assert group.run(lambda ctx: (ctx.epoch, os.getpid())) == before


def test_run_streams_and_ctrl_c_or_a_timeout_leaves_no_process(plugin, sleepers):
    process = plugin.start("run", "warm", "-ojson", "--", "sh", "-c", "sleep 617 & echo up; wait")
    assert json.loads(process.stdout.readline())["text"] == "up"
    wait_for(lambda: sleepers() == 3, "each rank's command to start")
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    wait_for(lambda: sleepers() == 0, "the ranks to stop, which the plugin does not wait for")
    assert "timed out" in plugin("run", "warm", "--timeout=1s", "--", "sleep", "617", code=124)
    wait_for(lambda: sleepers() == 0, "the ranks to stop after the timeout")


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
    wait_for(lambda: in_barrier() == {(0, 2): True, (1,): False}, "the ranks' stacks to differ")
    assert "worker: rank 1  in warm-" in plugin("stacks", "warm")
    future.cancel()


def test_an_unknown_role_gets_one_clear_line(plugin):
    assert "no role 'x', only worker" in plugin("run", "warm", "--role=x", "--", "true", code=1)


def test_reset_gives_a_new_epoch_on_the_same_pods(group, plugin):
    def pod(ctx):
        return os.environ["KUBECOLLECTIVE_POD_UID"]

    pods = group.run(lambda ctx: ctx.state.setdefault("pod", pod(ctx)), timeout=60)
    epoch = json.loads(plugin("reset", "warm", "-o", "json"))["epoch"]
    with pytest.raises(kc.GroupReformed):
        group.run(lambda ctx: None)
    after = group.run(lambda ctx: (ctx.epoch, ctx.state, pod(ctx)))
    assert after == [(epoch, {}, uid) for uid in pods]
