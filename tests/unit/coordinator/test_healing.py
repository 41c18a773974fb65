"""The coordinator on fake actors: what it blames when a rank or a pod fails, and how it heals."""

import asyncio
from dataclasses import replace

import pytest

from kubecollective_worker.contracts.calls import ResultKind
from kubecollective_worker.contracts.errors import FormationError
from kubecollective_worker.contracts.protocol import Step
from kubecollective_worker.coordinator.container_actors import LEAVE_SECONDS
from kubecollective_worker.coordinator.pod_monitor import ABANDON_SECONDS, MISSED_HEARTBEATS
from tests.unit.coordinator.fake_actors import BLOCK, IMPORT_SECONDS, PEER_ERROR
from tests.unit.coordinator.fake_runtime import NODE_TIMEOUT_SECONDS
from tests.unit.coordinator.scripted_group import ScriptedGroup, formed, role
from tests.unit.coordinator.virtual_time import on_virtual_time


def replaced(old, group):
    """The ranks that have another process than in `old`."""
    return [rank for rank, process in enumerate(group.ranks()) if process is not old[rank]]


@on_virtual_time
async def test_on_gloo_a_standby_takes_a_killed_ranks_place_and_the_others_are_kept():
    group = await formed()
    old, (standby,) = group.ranks(), group.standbys(1)
    old[3].die(log_tail="last line")
    assert await group.until_formed_again() < IMPORT_SECONDS
    assert group.ranks() == [*old[:3], standby]
    assert group.failure() == ("RankDied", 3, 1)
    assert group.report.last_failure.log_tail == "last line"
    await group.until(lambda: any(each.imported for each in group.standbys(1)))


@on_virtual_time
async def test_on_nccl_standbys_take_the_place_of_every_rank():
    group = await formed(role(backend="nccl"))
    old, standbys = group.ranks(), group.standbys(0) + group.standbys(1)
    old[3].die()
    assert await group.until_formed_again() < IMPORT_SECONDS
    assert group.ranks() == standbys
    assert not any(process.alive for process in old)


@on_virtual_time
async def test_on_nccl_the_survivors_are_replaced_while_the_role_waits_for_a_pod():
    group = await formed(role(backend="nccl"), standby=False)
    old = group.ranks()
    group.container(1).crash()
    await asyncio.sleep(10)
    assert not any(process.alive for process in old)
    assert [standby.imported for standby in group.standbys(0)] == [True, True]


@on_virtual_time
async def test_a_standby_that_has_died_is_no_failure_and_is_passed_over():
    group = await formed()
    old = group.ranks()
    group.standbys(0)[0].die()
    old[0].die()
    assert await group.until_formed_again() > IMPORT_SECONDS
    assert (replaced(old, group), group.role().epoch) == ([0], 2)


@on_virtual_time
async def test_a_standby_that_does_not_answer_is_passed_over_after_a_timeout():
    group = await formed()
    group.standbys(0)[0].freeze()
    group.ranks()[0].die()
    seconds = await group.until_formed_again()
    assert seconds == pytest.approx(LEAVE_SECONDS + IMPORT_SECONDS, abs=0.5)


@on_virtual_time
async def test_a_frozen_rank_is_killed_by_its_agent_and_replaced_without_a_wait():
    group = await formed()
    old = group.ranks()
    old[1].freeze()
    assert await group.until_formed_again() < 1
    assert (group.failure(), old[1].alive) == (("RankStopped", 1, 1), False)


@on_virtual_time
async def test_a_heartbeat_that_a_later_one_has_overtaken_is_dropped():
    group = await formed()
    container = group.coordinator.role("worker").epoch.containers[0]
    latest = container.heartbeat
    container.record(replace(latest, serial=latest.serial - 1, epoch=0))
    assert container.heartbeat == latest


@on_virtual_time
async def test_a_survivor_that_does_not_leave_the_broken_epoch_is_replaced_too():
    group = await formed()
    old = group.ranks()
    group.inject("leave", 0, lambda _: asyncio.sleep(1000))
    old[3].die()
    assert await group.until_formed_again() == pytest.approx(LEAVE_SECONDS, abs=0.5)
    assert (replaced(old, group), old[0].alive) == ([0, 3], False)


@on_virtual_time
async def test_the_fabric_is_measured_again_only_on_other_containers():
    group = await formed()
    group.ranks()[0].die()
    await group.until_formed_again()
    group.restart_container(1)
    await group.until_formed_again()
    measured = {call.args[0].epoch: call.args[1] for call in group.calls("verify")}
    assert measured == {1: True, 2: False, 3: True}


@pytest.mark.parametrize(
    ("backend", "first", "later"), [("ray", "Gloo", "Ray"), ("nccl", "IB", "Socket")]
)
@on_virtual_time
async def test_the_same_containers_are_measured_again_only_on_another_transport(
    backend, first, later
):
    async def after_a_recovery(transport, bandwidth):
        group.runtime.transports, group.runtime.bus_bandwidth = {transport}, bandwidth
        group.ranks()[0].die()
        await group.until_formed_again()
        return group.role().verification

    group = await formed(role(backend=backend))
    before = await after_a_recovery(first, 10**9)
    assert await after_a_recovery(first, 1000) == before
    after = await after_a_recovery(later, 1000)
    assert (before.transports, after.transports) == ((first,), (later,))
    assert after.bus_bandwidth <= 1000


@on_virtual_time
async def test_a_call_names_the_rank_that_died_in_it_and_the_next_is_told_of_the_lost_state():
    group = await formed()
    for rank in range(4):
        group.inject("execute", rank, BLOCK)
    running = group.call()
    await group.until(lambda: group.ranks()[2].call)
    group.ranks()[2].die()
    result = await running
    assert (result.kind, result.rank) == (ResultKind.REFORMED, 2)
    assert (await group.call(seen_epoch=1)).kind is ResultKind.REFORMED
    assert (await group.call(seen_epoch=2)).kind is ResultKind.DONE


@on_virtual_time
async def test_the_failure_after_the_last_restart_fails_every_role_and_ends_their_processes():
    group = await formed(role(), role("other"), charge_limit=2)
    for _ in range(2):
        group.ranks()[0].die()
        await group.until_formed_again()
    assert group.role("other").step is Step.READY
    group.ranks()[1].die()
    await group.until(lambda: not group.live_processes())
    assert [each.step for each in group.report.roles] == [Step.FAILED, Step.FAILED]
    assert group.failure() == ("RankDied", 1, 2)
    assert "role worker is failed: Rank 1 in pod worker-0" in (await group.call()).message


@on_virtual_time
async def test_a_pod_that_misses_a_few_heartbeats_is_no_failure():
    group = await formed()
    for _ in range(3):
        group.container(1).set_reachable(False)
        await asyncio.sleep(MISSED_HEARTBEATS - 2)
        group.container(1).set_reachable(True)
        await asyncio.sleep(1)
    assert (group.role().step, group.role().epoch) == (Step.READY, 1)


@on_virtual_time
async def test_a_pod_that_stops_answering_breaks_the_epoch_and_keeps_its_ranks_when_it_is_back():
    group = await formed()
    old = group.ranks()
    group.container(1).set_reachable(False)
    assert await group.until(group.failure) == pytest.approx(MISSED_HEARTBEATS, abs=1.5)
    assert (group.failure(), group.role().joined) == (("PodUnreachable", None, 1), False)
    group.container(1).set_reachable(True)
    await group.until_formed_again()
    assert group.ranks() == old
    assert (await group.call(seen_epoch=1)).kind is ResultKind.DONE
    await asyncio.sleep(2 * ABANDON_SECONDS)
    assert not any(report.roles[0].abandoned for report in group.history)


@pytest.mark.parametrize("fault", [lambda c: c.set_reachable(False), lambda c: c.crash()])
@on_virtual_time
async def test_a_pod_that_stays_away_is_reported_as_abandoned_until_it_is_replaced(fault):
    group = await formed()
    old = group.ranks()
    fault(group.container(1))
    await group.until(group.failure)
    waited = await group.until(lambda: group.role().abandoned == ("uid-worker-1",))
    assert waited == pytest.approx(ABANDON_SECONDS, abs=1.5)
    group.replace_pod(1)
    await group.until_formed_again()
    assert (group.role().abandoned, replaced(old, group), group.report.charged) == ((), [2, 3], 1)


@on_virtual_time
async def test_a_restarted_container_is_used_while_ray_still_lists_the_old_one():
    group = await formed()
    old = group.ranks()
    group.restart_container(1)
    assert await group.until_formed_again() < NODE_TIMEOUT_SECONDS
    assert (group.failure(), replaced(old, group)) == (("PodLost", None, 1), [2, 3])
    assert group.ranks()[2].container is group.container(1)


@on_virtual_time
async def test_an_agent_that_dies_is_replaced_with_its_pods_ranks():
    group = await formed()
    old = group.ranks()
    group.container(0).live_actors[0].die()
    await group.until_formed_again()
    assert (group.failure(), replaced(old, group)) == (("AgentLost", None, 1), [0, 1])
    assert not old[0].alive


@on_virtual_time
async def test_a_draining_pod_does_not_count_as_a_restart_even_when_its_container_ends():
    group = await formed(charge_limit=0)
    old = group.ranks()
    group.container(1).drain()
    await group.until(group.failure)
    group.container(1).crash()
    await asyncio.sleep(5)
    group.replace_pod(1)
    await group.until_formed_again()
    assert (group.failure(), replaced(old, group)) == (("PodDeleted", None, 0), [2, 3])


@on_virtual_time
async def test_a_pod_that_the_operator_removes_loses_its_actors_once_its_log_is_flushed():
    group = await formed()
    removed = group.container(1)
    group.replace_pod(1)
    await group.until_formed_again()
    assert [call.actor.container for call in group.calls("flush_log")] == [removed]
    assert removed.live_actors == []
    assert group.failure() == ("PodDeleted", None, 0)


@on_virtual_time
async def test_a_hang_names_the_rank_that_did_not_enter_and_keeps_the_processes():
    group = await formed(hang_seconds=30)
    old = group.ranks()
    group.hang(absent_rank=2)
    assert await group.until_formed_again() == pytest.approx(30, abs=1.5)
    assert (group.failure(), group.ranks()) == (("Hang", 2, 1), old)
    assert group.report.last_failure.message.endswith("did not enter it: rank 2 at train.py:2")


@pytest.mark.parametrize(
    ("backend", "kind"), [("gloo", ResultKind.RAISED), ("nccl", ResultKind.REFORMED)]
)
@on_virtual_time
async def test_a_call_that_hangs_is_told_that_its_state_is_lost_only_on_nccl(backend, kind):
    group = await formed(role(backend=backend), hang_seconds=30)
    group.inject("execute", 2, BLOCK)
    group.hang(absent_rank=2)
    result = await group.call()
    assert (result.kind, result.rank) == (kind, 2)


@on_virtual_time
async def test_a_peer_error_in_a_step_waits_for_its_cause():
    async def die_later(process):
        await asyncio.sleep(2)
        process.die(out_of_memory=True)

    group = ScriptedGroup()
    group.inject("verify", 0, FormationError("VerificationFailed", PEER_ERROR))
    group.inject("verify", 3, die_later)
    await group.until_all_ready()
    assert group.failure() == ("OOMKilled", 3, 1)


@on_virtual_time
async def test_a_rank_whose_gpu_failed_is_replaced_though_its_process_lives_on():
    async def device_side_assert(process):
        process.gpu_failed = True
        raise FormationError("DeviceFailed", "its GPU has failed", "Assertion failed")

    group = await formed()
    old = group.ranks()
    group.inject("execute", 1, device_side_assert)
    result = await group.call()
    assert (result.kind, result.rank) == (ResultKind.REFORMED, 1)
    await group.until_all_ready()
    assert (group.failure(), replaced(old, group)) == (("DeviceFailed", 1, 1), [1])
    assert (group.report.last_failure.log_tail, old[1].alive) == ("Assertion failed", False)
