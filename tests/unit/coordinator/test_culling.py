"""Replaced stragglers and avoided nodes, in a real coordinator on fake actors."""

import asyncio

import pytest

from kubecollective_worker.contracts.errors import FormationError
from kubecollective_worker.contracts.protocol import Step
from kubecollective_worker.coordinator.culling import STRAGGLER_SECONDS
from kubecollective_worker.coordinator.node_faults import (
    WINDOW_SECONDS,
    NodeFailure,
    Verdict,
    judge,
)
from kubecollective_worker.fabric.findings import SlowNode
from tests.unit.coordinator.scripted_group import ScriptedGroup, formed, job, pooled, role
from tests.unit.coordinator.test_spares import reasons
from tests.unit.coordinator.test_training import train
from tests.unit.coordinator.virtual_time import on_virtual_time

BAD = "worker-1"


@pytest.mark.parametrize("kind", [job, role])
@on_virtual_time
async def test_a_spare_replaces_a_straggler_but_only_once_for_the_same_ranks(kind):
    group = await formed(pooled(kind, spares=2), replace_stragglers=True)
    slow = group.role().members[1]
    train(group, slow=3)
    assert await group.until_formed_again() > STRAGGLER_SECONDS
    assert slow not in group.role().members
    assert (reasons(group), group.report.charged) == (["StragglerReplaced"], 0)
    await group.until(
        lambda: [spare.uid for spare in group.role().spares if spare.retired] == [slow]
    )
    train(group, slow=3)
    await asyncio.sleep(10 * STRAGGLER_SECONDS)
    assert group.role().progress.straggler and group.role().epoch == 2


@pytest.mark.parametrize(("pods", "replaces"), [(2, True), (3, False)])
@on_virtual_time
async def test_a_straggler_stays_without_a_ready_spare_or_without_being_asked(pods, replaces):
    group = await formed(pooled(job, pods=pods, spares=1), replace_stragglers=replaces)
    train(group, slow=3)
    await asyncio.sleep(10 * STRAGGLER_SECONDS)
    assert group.role().progress.straggler and group.role().epoch == 1


async def fail_repeatedly(victims, kind=job, limit=2):
    """Fail each attempt on the ranks that `victims` picks, the first a second before the others."""
    group = await formed(
        pooled(kind, replicas=3, spares=1), avoid_node_after=limit, charge_limit=99
    )
    for _ in range(8):
        if not (failing := victims(group.ranks())):
            break
        failing[0].die(code=1)
        for other in failing[1:]:
            asyncio.get_running_loop().call_later(1, lambda other=other: other.die(code=1))
        await group.until_formed_again()
        await asyncio.sleep(15)
    return group


def on_bad_node(ranks):
    return [rank for rank in ranks if rank.container.node.pod_uid == f"uid-{BAD}"][:1]


@pytest.mark.parametrize("kind", [job, role])
@pytest.mark.parametrize(("limit", "failures"), [(1, 2), (2, 2), (4, 4)])
@on_virtual_time
async def test_a_node_that_fails_with_any_ranks_is_avoided(kind, limit, failures):
    group = await fail_repeatedly(on_bad_node, kind, limit)
    assert (group.report.avoided_nodes, group.report.charged) == ((f"node-{BAD}",), failures)
    assert reasons(group).count("NodeAvoided") == 1 and "RanksMoved" in reasons(group)
    group.configure(avoid_node_after=0)
    assert group.report.avoided_nodes == ()


@pytest.mark.parametrize(
    "victims",
    [lambda ranks: [ranks[2]], lambda ranks: on_bad_node(ranks) + ranks],
    ids=["a bug in one rank", "a bug in all ranks, of which one node's are the fastest"],
)
@on_virtual_time
async def test_no_node_is_avoided_for_a_failure_of_the_script(victims):
    group = await fail_repeatedly(victims)
    assert (group.report.charged, any(each.avoided_nodes for each in group.history)) == (8, False)


@on_virtual_time
async def test_no_node_is_avoided_when_it_is_the_head_that_is_cut_off():
    group = await formed(pooled(job, spares=0), avoid_node_after=1, charge_limit=99)
    for _ in range(3):
        for reachable in (False, True):
            for container in group.runtime.containers:
                container.set_reachable(reachable)
            await asyncio.sleep(30)
        assert group.role().step is Step.READY
    assert reasons(group) == ["PodUnreachable"] * 3


def test_only_recent_failures_of_the_same_kind_count():
    latest = NodeFailure(WINDOW_SECONDS, "a", 0, "NonZeroExit", 1)
    again = NodeFailure(10, "a", 8, "NonZeroExit", 1)
    assert judge(latest, [again], 2) is Verdict.AVOID
    assert judge(latest, [again, NodeFailure(0, "b", 0, "NonZeroExit", 1)], 2) is Verdict.AVOID
    assert judge(latest, [again, NodeFailure(9, "b", 0, "NonZeroExit", 2)], 2) is Verdict.AVOID
    assert judge(latest, [again, NodeFailure(9, "b", 0, "NonZeroExit", 1)], 2) is Verdict.NONE
    assert judge(latest, [NodeFailure(10, "a", 8, "OOMKilled")], 2) is Verdict.MOVE_RANKS
    assert judge(NodeFailure(0, "a", 0, "SlowFabric"), [], 5) is Verdict.AVOID


@on_virtual_time
async def test_a_slow_node_is_avoided_at_once_and_the_role_forms_with_its_spare():
    group = ScriptedGroup(pooled(spares=1), avoid_node_after=3, min_bus_bandwidth=10**8)
    group.runtime.bus_bandwidth, group.runtime.slow_node = 10**7, SlowNode("n", 2, 1, 9)
    await group.until(lambda: group.report.avoided_nodes)
    group.runtime.bus_bandwidth = 10**9
    await group.until_all_ready()
    slow = group.report.last_failure.pod
    assert group.report.avoided_nodes == (f"node-{slow}",)
    assert f"uid-{slow}" not in group.role().members


@on_virtual_time
async def test_a_role_on_one_node_moves_to_a_spare_and_avoids_nothing():
    group = await formed(pooled(job, replicas=1, spares=1), avoid_node_after=2, charge_limit=99)
    nodes = []
    for _ in range(4):
        nodes += group.role().members
        group.ranks()[0].die(code=1)
        await group.until_formed_again()
        await asyncio.sleep(15)
    assert (nodes, group.report.avoided_nodes) == (["uid-worker-0", *["uid-worker-1"] * 3], ())


@pytest.mark.parametrize("fields", [{"spares": 1}, {"min_replicas": 1}], ids=str)
@on_virtual_time
async def test_a_member_that_cannot_form_makes_way(fields):
    async def no_gpu(process):
        if process.container.node.pod_uid == "uid-worker-0":
            raise FormationError("NoCUDA", "no device")

    group = ScriptedGroup(pooled(job, **fields))
    group.inject("open_store", 0, no_gpu, times=1000)
    await group.until_all_ready()
    await group.until(lambda: group.role().spares[0].trouble)
    assert "uid-worker-0" not in group.role().members and group.report.charged == 0
