"""Faults injected, one after the other, into an NCCL role of two pods with two ranks each.

A pod is deleted by SIGTERM, and cut off by stopping all its processes. The tests in tests/gpu have
the kill in a collective and the skipped collective.
"""

import json
import os
import re
from pathlib import Path

import pytest

import kubecollective as kc
from kubecollective_worker.host import subreaper
from kubecollective_worker.rank.builtin_calls.fabric_check import check_fabric
from tests.local_groups import (
    RECOVERY,
    RoleUnderTest,
    first_process,
    hold_the_gil_until_seen,
    operator_pid,
    plugin,
    processes,
    send_signal,
    start_on_nccl,
)


@pytest.fixture(scope="module")
def group():
    role = {"replicas": 2, "ranksPerPod": 2, "gpu": {"count": 4}}
    with start_on_nccl({"workers": [role], "recovery": RECOVERY}, name="recovery") as group:
        yield group


@pytest.fixture
def workers(group):
    return RoleUnderTest(group)


def test_local_rank_selects_the_first_of_a_ranks_own_gpus(group, tmp_path):
    def binding(ctx):

        indexes = [device.index for device in ctx.devices]
        return os.environ["CUDA_VISIBLE_DEVICES"], os.environ["LOCAL_RANK"], indexes

    assert group.run(binding) == [
        (visible, *own)
        for visible in ("0,1,2,3", "4,5,6,7")
        for own in (("0", [0, 1]), ("2", [2, 3]))
    ]
    show = 'echo "$LOCAL_RANK $KUBECOLLECTIVE_LOCAL_RANK $KUBECOLLECTIVE_DEVICES"'
    printed = plugin(group, "run", f"--folder={tmp_path}", "--", "sh", "-c", show)
    assert sorted(printed.splitlines()) == [
        f"[rank {rank}] {own}" for rank, own in enumerate(["0 0 0,1", "2 1 2,3"] * 2)
    ]


def test_on_one_host_there_is_no_transport_to_report(group):
    assert group.status().verification.transport is None


def test_the_fabric_check_and_collectives_on_values_leave_the_group_as_it_was(group, workers):
    report = json.loads(plugin(group, "check", "--max-bytes=4096", "-o=json"))
    assert (report["backend"], report["sweep"][-1]["bytes"]) == ("nccl", 4096)
    assert [rank["device"] for rank in report["ranks"]] == ["rehearsal"] * 4
    _, survey = group.run(check_fabric, ["near", "far"], 4, timeout=60)[0][1]
    assert [pair.nodes for pair in survey.pairs] == [("near", "far")]
    assert group.run(lambda ctx: kc.all_gather(ctx.rank)) == [[0, 1, 2, 3]] * 4
    workers.unharmed()


def test_sends_on_a_gloo_subgroup_are_no_stray_collective(group, workers):
    def fan_out(ctx):
        import torch
        import torch.distributed as dist

        gloo, value = dist.new_group(backend="gloo"), torch.tensor([7 * (ctx.rank == 0)])
        for peer in range(1, 4) if ctx.rank == 0 else ():
            dist.send(value, peer, group=gloo)
        if ctx.rank:
            dist.recv(value, 0, group=gloo)
        return value.item()

    assert group.run(fan_out, timeout=60) == [7] * 4
    workers.unharmed()


def test_a_call_returns_only_when_its_collectives_have_ended(workers):
    def add_late(ctx):
        import time

        import torch

        if ctx.rank == 3:
            time.sleep(0.5)  # Longer than the others wait before they report what they began.
        total = torch.tensor([ctx.rank + 1], device=ctx.device)
        torch.distributed.all_reduce(total, async_op=True)
        return total

    assert [int(total) for total in workers.role.run(add_late, timeout=60)] == [10] * 4


def test_a_refused_collective_is_no_hang_and_a_busy_rank_is_not_dead(group, workers, tmp_path):
    def be_refused(ctx):
        import torch

        torch.distributed.all_reduce(torch.ones(2, 2, device=ctx.device)[:, 0])

    with pytest.raises(kc.RankError, match="contiguous"):
        group.run(be_refused, timeout=60)
    send_signal("STOP", workers.pids[0])
    send_signal("CONT", workers.pids[0])
    hold_the_gil_until_seen(group, 2, 7, tmp_path)  # Longer than a collective may hang.
    workers.unharmed()


@pytest.mark.parametrize("collective", ["all_reduce", "broadcast"])
def test_a_collective_that_only_one_rank_began_pairs_with_no_later_call(workers, collective):
    def stray(ctx, collective):
        import torch

        tensor = torch.tensor([100], device=ctx.device)
        if ctx.rank == 0 and collective == "all_reduce":
            torch.distributed.all_reduce(tensor)
        elif ctx.rank == 0:  # This one even ends, with its data in a buffer.
            torch.distributed.broadcast(tensor, src=0)

    with pytest.raises(kc.RankError, match="ranks 1-3 returned without a collective"):
        workers.role.run(stray, collective, timeout=60)
    workers.recovered(restarts=(0,))


def test_a_send_that_ends_without_its_receive_costs_the_processes_and_says_so(workers):
    def stray(ctx):
        import torch

        if ctx.rank == 0:
            torch.distributed.send(torch.tensor([111], device=ctx.device), 1)

    with pytest.raises(kc.RankError, match=r"rank 0 returned with a send.*\n.*get new processes"):
        workers.role.run(stray, timeout=60)
    with pytest.raises(kc.GroupReformed, match=r"the cause: .*a send that no rank received"):
        workers.role.run(stray, timeout=60)
    workers.recovered(restarts=(0,), notified=True)


def test_an_idle_rank_is_killed(group, workers):
    group.rank(3).run(lambda ctx: print("my last line"))
    send_signal("KILL", workers.pids[3])
    assert workers.healed("RankDied", rank=3).log_tail.endswith("my last line\n")
    assert "RankDied" in plugin(group, "status")


def test_a_rank_is_killed_in_the_rendezvous(group, workers):
    folder = group.rank(1).run(lambda ctx: __import__("os").environ["KUBECOLLECTIVE_RUN_DIR"])
    Path(folder, "die-as-rank-1").touch()
    group.reset()
    failure = workers.healed("RankDied", rank=1, notified=True)
    assert failure.log_tail.endswith("dying as NCCL connects\n")


def test_a_stopped_rank_is_replaced(workers):
    send_signal("STOP", workers.pids[1])
    workers.healed("RankStopped", rank=1)


def test_tensors_of_unequal_sizes_hang_and_no_rank_is_blamed(workers):
    def mismatch(ctx):
        import torch

        torch.distributed.all_reduce(torch.ones(10 if ctx.rank == 3 else 1000, device=ctx.device))

    with pytest.raises(kc.GroupReformed):
        workers.role.run(mismatch, timeout=60)
    failure = workers.healed("Hang", rank=None, notified=True)
    assert failure.rank is None
    assert "that the ranks agree on it" in failure.message


def test_two_ranks_die_at_once_while_the_operator_is_stopped(group, workers):
    def die(ctx):

        if ctx.rank in (1, 2):
            os.abort()

    send_signal("STOP", operator_pid(group.folder))
    try:
        with pytest.raises(kc.GroupReformed):
            group.run(die, timeout=60)
        assert group.run(lambda ctx: ctx.state, timeout=120) == [{}] * 4
        assert group.status() == workers.before
    finally:
        send_signal("CONT", operator_pid(group.folder))
    assert workers.healed("RankCrashed", rank=None, notified=True).rank in (1, 2)


def test_a_pod_is_told_to_stop(group, workers):
    send_signal("TERM", first_process(group, 0))
    workers.healed("PodDeleted", pod_of=0, restarts=(0,))


def test_a_pod_is_cut_off_and_comes_back(group, workers):
    cut_off = subreaper.descendants(first_process(group, 2))
    send_signal("STOP", *cut_off)
    try:
        workers.wait_for_failure("PodUnreachable")
        assert group.status().phase == "Recovering"
    finally:
        send_signal("CONT", *cut_off)
    workers.healed("PodUnreachable", pod_of=2)


def test_a_pod_is_killed(group, workers):
    pod = first_process(group, 2)
    send_signal("KILL", pod, *subreaper.descendants(pod))
    assert workers.healed("ContainerCrashed", pod_of=2).exit_code == 137


@pytest.mark.parametrize(
    ("command", "reason"),
    [(r"\S+ \S+entry.py coordinator$", "CoordinatorRestarted"), (r"\S+gcs_server ", "HeadCrashed")],
    ids=["coordinator", "head"],
)
def test_a_part_of_the_head_is_killed(group, workers, command, reason):
    (pid,) = (pid for pid, title in processes(group.folder).items() if re.match(command, title))
    send_signal("KILL", pid)
    assert workers.healed(reason, rank=None).pod == workers.before.coordinator.pod
