"""Faults of ranks injected, one after the other, into a Gloo group of two pods with two ranks each.

After each, `healed` checks the blame, the sum and who kept their state, and the fixture checks what
is left over. tests/e2e has the faults of pods and nodes, and tests/rehearsal has NCCL.
"""

import os
import re

import pytest

import kubecollective as kc
from hack.waiting import wait_for
from kubecollective_worker.host import procfs
from tests.local_groups import (
    RECOVERY,
    RoleUnderTest,
    hold_the_gil_until_seen,
    plugin,
    send_signal,
    wait_until_tidy,
)


@pytest.fixture(scope="module")
def group():
    spec = {"workers": [{"replicas": 2, "ranksPerPod": 2}], "recovery": RECOVERY}
    with kc.local(spec, name="recovery", timeout=240, output=None) as group:
        yield group


@pytest.fixture
def workers(group):
    shared_memory = set(os.listdir("/dev/shm"))
    yield RoleUnderTest(group)
    wait_until_tidy(group, rank_processes=3)  # two ranks and a standby
    wait_for(lambda: set(os.listdir("/dev/shm")) <= shared_memory, "/dev/shm to be as it was")


@pytest.mark.parametrize("rank", [3, 0])
def test_an_idle_rank_is_killed(group, workers, rank):
    group.rank(rank).run(lambda ctx: print("my last line"))
    send_signal("KILL", workers.pids[rank])
    failure = workers.healed("RankDied", rank=rank, lost={rank})
    assert failure.log_tail.endswith("my last line\n")
    assert "RankDied" in plugin(group, "status")


def test_a_rank_is_killed_in_a_collective(group, workers):
    def die_midway(ctx):
        import os

        import torch

        for step in range(1000):
            if (ctx.rank, step) == (2, 20):
                os.kill(os.getpid(), 9)
            torch.distributed.all_reduce(torch.ones(1000))

    with pytest.raises(kc.GroupReformed, match="rank 2"):
        group.run(die_midway, timeout=60)
    workers.healed("RankDied", rank=2, lost={2}, notified=True)


def test_a_rank_is_killed_in_the_rendezvous(group, workers):
    def sabotage(ctx):
        import os

        import torch.distributed as dist

        if ctx.rank == 1:
            dist.PrefixStore = lambda *_, **__: os.kill(os.getpid(), 9)
            raise ValueError("leave the others in a collective, so that the group forms again")
        dist.barrier()

    with pytest.raises(kc.RankError):
        group.run(sabotage, timeout=60)
    workers.healed("RankDied", rank=1, lost={1})


def test_a_stopped_rank_is_replaced_and_cannot_come_back(workers):
    send_signal("STOP", workers.pids[1])
    workers.wait_for_failure("RankStopped")
    workers.wait_for_next_epoch()
    send_signal("CONT", workers.pids[1])
    workers.healed("RankStopped", rank=1, lost={1})


def test_a_rank_that_holds_the_gil_or_pauses_briefly_is_not_dead(group, workers, tmp_path):
    send_signal("STOP", workers.pids[0])
    send_signal("CONT", workers.pids[0])
    hold_the_gil_until_seen(group, 2, 12, tmp_path)  # Longer than a pod may be silent.
    assert group.status() == workers.before


def test_one_rank_skips_a_collective(group, workers):
    def skip(ctx):
        import time

        import torch

        if ctx.rank == 2:
            time.sleep(600)
        torch.distributed.all_reduce(torch.ones(1))

    with pytest.raises(kc.RankError) as raised:
        group.run(skip, timeout=60)
    assert raised.value.rank == 2
    failure = workers.healed("Hang", rank=2, lost=set())
    assert re.search(
        r"did not enter it: rank 2 at \S*test_recovery.py:\d+ in skip$", failure.message
    )


def test_a_collective_that_only_one_rank_queued_pairs_with_no_later_call(group, workers):
    def add(ctx, value, alone):
        import torch

        total = torch.tensor([value])
        if not alone or ctx.rank == 0:
            torch.distributed.all_reduce(total, async_op=alone)
        return total.item()

    with pytest.raises(kc.RankError, match="ranks 1-3 returned without a collective"):
        group.run(add, 100, True, timeout=60)
    assert group.run(add, 1, False, timeout=60) == [4] * 4
    assert workers.wait_for_next_epoch().restarts == workers.before.restarts


def test_tensors_of_unequal_sizes(group, workers):
    def mismatch(ctx):
        import torch

        torch.distributed.broadcast(torch.ones(10 if ctx.rank == 3 else 1000), src=0)
        torch.distributed.barrier()

    with pytest.raises(kc.GroupReformed):
        group.run(mismatch, timeout=60)
    assert "4000 vs 40" in workers.healed("SizeMismatch", rank=3, lost={3}, notified=True).message


def test_two_ranks_die_at_once(group, workers):
    def die(ctx, pids):
        import subprocess
        import time

        if ctx.rank == 0:  # A rank that was to kill itself might be interrupted first.
            subprocess.Popen(["sh", "-c", 'kill -9 "$0" "$1"', *map(str, pids)])
        time.sleep(600)

    with pytest.raises(kc.GroupReformed):
        group.run(die, workers.pids[1:3], timeout=60)
    # The second death is a failure of its own only if the next epoch had begun by then.
    assert workers.healed(
        "RankDied", rank=None, lost={1, 2}, restarts=(1, 2), notified=True
    ).rank in (1, 2)


def test_a_reset_gives_new_processes_and_costs_nothing(group, workers):
    epoch = group.reset()
    assert group.run(lambda ctx: ctx.state) == [{}] * 4
    status = workers.wait_for_next_epoch()
    assert (status.epoch, status.restarts) == (epoch, workers.before.restarts)


@pytest.mark.parametrize("end", ["killed", "reset"])
def test_a_rank_takes_its_children_and_its_shared_memory_with_it(group, workers, end):
    def start_helpers(ctx):
        import subprocess
        from multiprocessing.shared_memory import SharedMemory

        import torch

        torch.multiprocessing.set_sharing_strategy("file_system")
        batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=1))
        ctx.state["held"] = (batches, next(batches), SharedMemory(create=True, size=8))
        daemon = subprocess.check_output("setsid sleep 600 >&- 2>&- & echo $!", shell=True)
        return [int(daemon), batches._workers[0].pid]

    before = set(os.listdir("/dev/shm"))
    helpers = group.rank(1).run(start_helpers)
    assert {name[:4] for name in set(os.listdir("/dev/shm")) - before} >= {"psm_", "torc"}
    if end == "reset":
        group.reset()
    else:
        assert not any(map(procfs.gone, helpers))
        send_signal("KILL", workers.pids[1])
        workers.healed("RankDied", rank=1, lost={1})
    workers.wait_for_next_epoch()
    assert all(map(procfs.gone, helpers))
