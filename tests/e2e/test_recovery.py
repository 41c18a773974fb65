"""Faults dealt, one after the other, to one warm group of two pods with two ranks each.

After each fault, `healed` checks the blame, the values, who kept their state, and the leftovers.
"""

import re
import subprocess

import pytest

import kubecollective as kc
from hack.waiting import wait_for
from tests.e2e import operator_control
from tests.e2e.inspection import (
    evict,
    pids,
    pod_of,
    reason,
    send_signal,
    wait_until_nothing_is_left,
    wait_until_tidy,
)

ALL = {0, 1, 2, 3}


class Subject:
    """The group, a client of it, and how things stood before the fault."""

    def __init__(self, group, client):
        self.group, self.client = group, client
        self.mark()

    def mark(self):
        def leave_mark(ctx):
            import os

            ctx.state["mark"] = ctx.rank
            return os.getpid()

        self.pids = self.client.run(leave_mark, timeout=120)
        self.before = self.group.wait_ready()
        self.start = len(self.group.history)
        self.pods = [pod_of(self.group, rank) for rank in range(4)]

    def signal(self, name, *ranks):
        for rank in ranks:
            send_signal(self.group, self.pods[rank].name, name, self.pids[rank])

    def blamed(self, why):
        earlier = self.before.last_failure and self.before.last_failure.time

        def is_new(status):
            failure = status.last_failure
            return failure and failure.time != earlier and failure.reason == why

        return self.group.wait(is_new, f"the blame {why}", 60, since=self.start).last_failure

    def healed(self, why, rank, lost, charged=(1,), told=False):
        """`lost` are the ranks that must have lost their state; the others must have kept it."""

        def check(ctx):
            import torch

            total = torch.tensor([ctx.rank + 1])
            torch.distributed.all_reduce(total)
            return total.item(), ctx.state.get("mark")

        failure = self.blamed(why)
        if rank is not None:
            pod = self.pods[rank]
            assert (failure.rank, failure.pod, failure.node) == (rank, pod.name, pod.node)
        self.group.wait_ready(after_epoch=self.before.epoch)
        if lost and not told:
            with pytest.raises(kc.GroupReformed):
                self.client.run(check, timeout=120)
        found = self.client.run(check, timeout=120)
        assert found == [(10, None if rank in lost else rank) for rank in range(4)]
        wait_until_tidy(self.group, processes=3)
        assert self.group.status.restarts - self.before.restarts in charged
        assert (failure.reason, failure.message[:1024]) in [
            (event["reason"], event["message"]) for event in self.group.events()
        ]
        return failure


@pytest.fixture(scope="module")
def group(local_cluster, apply_for_module):
    apart = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "DoNotSchedule",
        "nodeTaintsPolicy": "Honor",
        "labelSelector": {"matchLabels": {"ray.io/node-type": "worker"}},
    }
    role = {
        "replicas": 2,
        "ranksPerPod": 2,
        "resources": {"requests": {"memory": "1Gi"}, "limits": {"memory": "3Gi"}},
        "template": {"spec": {"topologySpreadConstraints": [apart]}},
    }
    spec = {
        "workers": [role],
        "head": {"nodeSelector": local_cluster.system_node_selector},
        "recovery": {"maxRestarts": 100, "hangTimeoutSeconds": 4, "healthyAfterSeconds": 3600},
    }
    group = apply_for_module("phoenix", spec)
    group.wait_ready()
    return group


@pytest.fixture
def subject(group):
    with kc.connect(group.name, group.namespace, output=None) as client:
        yield Subject(group, client)


def rank_on(subject, node):
    return next(rank for rank, pod in enumerate(subject.pods) if pod.node == node)


@pytest.mark.parametrize("rank", [3, 0])
def test_an_idle_rank_is_killed(subject, rank):
    subject.client.rank(rank).run(lambda ctx: print("my last words"))
    subject.signal("KILL", rank)
    failure = subject.healed("RankDied", rank, lost={rank})
    assert failure.log_tail.endswith("my last words\n")
    shown = subprocess.check_output(
        ["kubectl", "collective", "status", subject.group.name, "-n", subject.group.namespace]
    )
    assert b"RankDied" in shown


def test_a_rank_is_killed_in_a_collective(subject):
    def die_midway(ctx):
        import os

        import torch

        for step in range(1000):
            if (ctx.rank, step) == (2, 20):
                os.kill(os.getpid(), 9)
            torch.distributed.all_reduce(torch.ones(1000))

    with pytest.raises(kc.GroupReformed, match="rank 2"):
        subject.client.run(die_midway, timeout=60)
    subject.healed("RankDied", 2, lost={2}, told=True)


def test_a_rank_is_killed_in_the_rendezvous(subject):
    def sabotage(ctx):
        import os

        import torch.distributed as dist

        if ctx.rank == 1:
            dist.init_process_group = lambda *_, **__: os.kill(os.getpid(), 9)
            raise ValueError("leave the others in a collective, so that the group forms again")
        dist.barrier()

    with pytest.raises(kc.RankError):
        subject.client.run(sabotage, timeout=60)
    subject.healed("RankDied", 1, lost={1})


def test_a_stopped_rank_is_replaced_and_cannot_come_back(subject):
    subject.signal("STOP", 1)
    subject.blamed("RankStopped")
    subject.group.wait_ready(after_epoch=subject.before.epoch)
    subject.signal("CONT", 1)
    subject.healed("RankStopped", 1, lost={1})


def test_a_rank_that_holds_the_gil_or_pauses_briefly_is_not_dead(subject):
    def hold_the_gil(ctx):
        import ctypes

        seconds = 12  # longer than a pod may be silent. Asking for the stack cuts a sleep short.
        while seconds:
            seconds = ctypes.PyDLL(None).sleep(seconds)

    subject.signal("STOP", 0)
    subject.signal("CONT", 0)
    busy = subject.client.rank(2).submit(hold_the_gil, timeout=60)
    command = ["kubectl", "collective", "stacks", subject.group.name, "-n", subject.group.namespace]
    wait_for(lambda: b"hold_the_gil" in subprocess.check_output(command), "the busy rank's stack")
    busy.result()
    assert subject.group.status == subject.before


def test_one_rank_skips_a_collective(subject):
    def skip(ctx):
        import time

        import torch

        if ctx.rank == 2:
            time.sleep(600)
        torch.distributed.all_reduce(torch.ones(1))

    with pytest.raises(kc.RankError) as raised:
        subject.client.run(skip, timeout=60)
    assert raised.value.rank == 2
    failure = subject.healed("Hang", 2, lost=set())
    assert re.search(
        r"did not enter it: rank 2 at \S*test_recovery.py:\d+ in skip$", failure.message
    )


def test_a_collective_that_only_one_rank_queued_pairs_with_no_later_call(subject):
    def add(ctx, value, alone):
        import torch

        total = torch.tensor([value])
        if not alone or ctx.rank == 0:
            torch.distributed.all_reduce(total, async_op=alone)
        return total.item()

    with pytest.raises(kc.RankError, match="ranks 1-3 returned without a collective"):
        subject.client.run(add, 100, True, timeout=60)
    assert subject.client.run(add, 1, False, timeout=60) == [4] * 4
    assert subject.group.wait_ready(subject.before.epoch).restarts == subject.before.restarts


def test_tensors_of_unequal_sizes(subject):
    def mismatch(ctx):
        import torch

        torch.distributed.broadcast(torch.ones(10 if ctx.rank == 3 else 1000), src=0)
        torch.distributed.barrier()

    with pytest.raises(kc.GroupReformed):
        subject.client.run(mismatch, timeout=60)
    assert "4000 vs 40" in subject.healed("SizeMismatch", 3, lost={3}, told=True).message


def test_a_rank_runs_out_of_memory(subject):
    def hoard(ctx):
        return [bytearray(b"x") * 2**27 for _ in range(64)]

    with pytest.raises(kc.GroupReformed):
        subject.client.rank(2).run(hoard, timeout=120)
    # On cgroup v2 the kernel ends the whole container, and on v1 only the largest process.
    whole = subject.blamed("OOMKilled").exit_code is not None
    subject.healed("OOMKilled", 2, lost={2, 3} if whole else {2}, told=True)


def test_two_ranks_die_at_once(subject):
    def die(ctx):
        import os

        if ctx.rank in (1, 2):
            os.kill(os.getpid(), 9)

    with pytest.raises(kc.GroupReformed):
        subject.client.run(die, timeout=60)
    # The second death is a failure of its own only if the next epoch had begun by then.
    assert subject.healed("RankDied", None, {1, 2}, charged=(1, 2), told=True).rank in (1, 2)


def test_a_rank_dies_while_the_operator_is_down(local_cluster, subject):
    with operator_control.stopped(local_cluster):
        with pytest.raises(kc.GroupReformed):
            subject.client.rank(1).run(lambda ctx: __import__("os").abort(), timeout=60)
        assert subject.client.run(lambda ctx: ctx.epoch) == [subject.before.epoch + 1] * 4
        assert subject.group.status == subject.before
    subject.healed("RankCrashed", 1, lost={1}, told=True)


def test_a_reset_gives_new_processes_and_costs_nothing(subject):
    epoch = subject.client.reset()
    assert subject.client.run(lambda ctx: ctx.state) == [{}] * 4
    status = subject.group.wait_ready(after_epoch=subject.before.epoch)
    assert (status.epoch, status.restarts) == (epoch, subject.before.restarts)


def test_a_pod_is_deleted(subject):
    subject.group.kubectl("delete", "pod", subject.pods[0].name, "--wait=false")
    subject.healed("PodDeleted", 0, lost={0, 1}, charged=(0,))
    assert pod_of(subject.group, 2) == subject.pods[2]


def test_a_pod_is_evicted(subject):
    evict(subject.group, subject.pods[2].name)
    subject.healed("Evicted", 2, lost={2, 3}, charged=(0,))


def test_the_nodes_are_partitioned(local_cluster, subject):
    near, far, *_ = local_cluster.nodes
    with local_cluster.partition(near, far):
        subject.blamed("PodUnreachable")
        assert subject.group.status.phase == "Recovering"
    subject.healed("PodUnreachable", rank_on(subject, far), lost=set())


@pytest.mark.slow
def test_a_node_is_powered_off(local_cluster, subject):
    node = local_cluster.nodes[1]
    rank = rank_on(subject, node)
    local_cluster.power_off(node)
    try:
        subject.healed("PodUnreachable", rank, lost={rank, rank + 1})
    finally:
        local_cluster.power_on(node)
    assert pod_of(subject.group, rank).node != node


def test_the_coordinator_is_killed(subject):
    group, head = subject.group, subject.before.coordinator.pod
    coordinator = pids(group, head, ".*entry.py coordinator", "coordinator")
    send_signal(group, head, "KILL", *coordinator, container="ray-head")
    assert subject.healed("CoordinatorRestarted", None, lost=ALL).pod == head
    assert group.status.workers[0].pods == subject.before.workers[0].pods
    assert group.status.epoch > subject.before.coordinator.epoch_limit


@pytest.mark.slow
def test_the_head_pod_is_deleted(subject):
    subject.group.kubectl("delete", "pod", subject.before.coordinator.pod, "--wait=false")
    subject.healed("HeadLost", None, lost=ALL, charged=(0,))


def test_a_group_that_stays_healthy_earns_its_budget_back(subject):
    subject.signal("KILL", 0)
    subject.blamed("RankDied")
    subject.group.patch({"recovery": {"healthyAfterSeconds": 2}})
    subject.group.wait(lambda s: s.restarts == 0 and s.phase == "Ready", "the budget's return")


def test_the_group_is_deleted_during_a_recovery(subject):
    group = subject.group
    group.kubectl("delete", "pod", subject.pods[0].name, "--wait=false")
    group.wait(lambda s: s.phase == "Recovering", "the recovery")
    group.delete()
    group.wait_gone()
    wait_until_nothing_is_left(group)


def test_a_head_that_crashes_for_ever_spends_the_budget_and_frees_the_pods(apply):
    head = {"name": "ray-head", "env": [{"name": "RAY_AUTH_TOKEN", "value": ""}]}
    spec = {
        "workers": [{}],
        "head": {"template": {"spec": {"containers": [head]}}},
        "recovery": {"maxRestarts": 1},
        "timeouts": {"teardownSeconds": 5},
    }
    group = apply("doomed", spec)
    status = group.wait(
        lambda s: reason(s, "TornDown") == "TornDown" and s.completion_time, "Failed"
    )
    assert (status.phase, reason(status, "Stalled")) == ("Failed", "RestartsExhausted")
    assert (status.restarts, status.last_failure.reason) == (1, "HeadCrashed")
    assert status.last_failure.log_tail
    assert group.pods() == []
