"""Calls through real relays, which a group of two pods with two ranks each is made to use."""

import os
from pathlib import Path

import pytest

import kubecollective as kc
from hack.waiting import wait_for
from tests.local_groups import RoleUnderTest, processes, send_signal

LINES = []


@pytest.fixture(scope="module")
def group():
    spec = {"workers": [{"replicas": 2, "ranksPerPod": 2}], "recovery": {"standby": False}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("small_relays")), os.pathsep)
        group = kc.local(spec, name="relays", timeout=240, output=lambda *line: LINES.append(line))
    with group:
        yield group


def relays(group):
    return {pid for pid, title in processes(group.folder).items() if title.startswith("ray::Relay")}


def test_large_arguments_large_results_output_and_errors_pass_through_relays(group):
    def echo(ctx, data):
        print("rank", ctx.rank)
        return data * (ctx.rank + 1)

    data = os.urandom(1 << 20)
    assert group.run(echo, data) == [data * (rank + 1) for rank in range(4)]
    assert sorted(LINES) == [(rank, f"rank {rank}\n") for rank in range(4)]
    assert len(relays(group)) == 2

    def one_raises(ctx):
        import time

        if ctx.rank == 3:
            raise KeyError("typo")
        print("waiting")
        time.sleep(600)

    workers = RoleUnderTest(group)
    with pytest.raises(kc.RankError, match="rank 3 raised KeyError"):
        group.run(one_raises)
    workers.unharmed()


def test_relays_that_are_killed_in_a_call_cost_no_rank_its_state_and_no_restart(group):
    def kill_and_wait(ctx, pids):
        import os
        import time

        import torch

        torch.distributed.barrier()
        for pid in pids if ctx.rank == 0 else ():
            os.kill(pid, 9)
        time.sleep(600)

    workers = RoleUnderTest(group)
    with pytest.raises(kc.GroupUnavailable, match="may have run in part"):
        group.run(kill_and_wait, relays(group))
    workers.recovered(lost=(), restarts=(0,))
    assert group.status().last_failure is None


def test_a_rank_that_is_killed_is_named_and_its_epochs_relays_end(group):
    workers, before = RoleUnderTest(group), relays(group)
    send_signal("KILL", workers.pids[2])
    workers.healed("RankDied", rank=2, lost={2})
    wait_for(lambda: not before & relays(group), "the old relays to end")
