"""The coordinator on fake actors: how a role forms, takes calls, changes and stops."""

import asyncio
import itertools
import logging
import math
from dataclasses import replace

import pytest

from kubecollective_worker.contracts.calls import ResultKind
from kubecollective_worker.contracts.errors import FormationError
from kubecollective_worker.contracts.protocol import Step, VerificationReport, placement_digest
from kubecollective_worker.coordinator.state_machine import FORMING, Reset
from kubecollective_worker.fabric.findings import SlowNode
from tests.unit.coordinator.fake_actors import BLOCK
from tests.unit.coordinator.fake_agent import FakeAgent
from tests.unit.coordinator.scripted_group import ScriptedGroup, formed, role
from tests.unit.coordinator.virtual_time import now, on_virtual_time


@on_virtual_time
async def test_a_role_goes_through_each_step_and_reports_its_slowest_ranks_verification():
    group = await formed(first_epoch=7)
    assert group.steps() == [(0, Step.WAITING), *((7, step) for step in (*FORMING, Step.READY))]
    assert group.role().verification == VerificationReport(4, 0.004, 10**9 - 3, True)
    assert group.role().master_address == "uid-worker-0.pods:20007"
    assert group.report.last_failure is None


@on_virtual_time
async def test_each_rank_runs_in_its_pod_with_its_own_gpus_which_the_agent_holds():
    spec = role(backend="nccl", gpus_per_pod=4)
    group = await formed(replace(spec, pods=spec.pods[::-1]))
    places = [(p.container.node.pod_uid, p.info.local_rank, [*p.info.gpus]) for p in group.ranks()]
    assert places == [
        ("uid-worker-0", 0, [0, 1]),
        ("uid-worker-0", 1, [2, 3]),
        ("uid-worker-1", 0, [0, 1]),
        ("uid-worker-1", 1, [2, 3]),
    ]
    actors = group.container(0).live_actors
    assert [actor.gpus for actor in actors if isinstance(actor, FakeAgent)] == [4]


@on_virtual_time
async def test_a_role_waits_for_its_last_pod_and_the_others_import_torch_meanwhile():
    group = ScriptedGroup(replace(role(), pods=role().pods[:1]))
    await asyncio.sleep(30)
    assert (group.role().step, group.role().joined) == (Step.WAITING, False)
    assert [standby.imported for standby in group.standbys(0)] == [True, True]
    group.change_role(role())
    await group.until_all_ready()
    assert group.role().joined


@pytest.mark.parametrize(
    ("backend", "standby", "count"), [("gloo", True, 1), ("nccl", True, 2), ("nccl", False, 0)]
)
@on_virtual_time
async def test_a_pod_keeps_as_many_standbys_as_one_failure_takes(backend, standby, count):
    group = await formed(role(backend=backend), standby=standby)
    assert [len(group.standbys(index)) for index in (0, 1)] == [count, count]


@on_virtual_time
async def test_a_rendezvous_that_times_out_is_tried_again_and_does_not_count_as_a_restart():
    group = ScriptedGroup(rendezvous_seconds=20, charge_limit=0)
    group.inject("join", 3, BLOCK)
    await group.until_step(Step.RENDEZVOUS)
    assert await group.until(group.failure) == pytest.approx(20, abs=0.5)
    assert group.failure() == ("RendezvousTimeout", None, 0)
    assert "ranks 0-3 had not finished after 20 s" in group.report.last_failure.message
    await group.until_all_ready()


@pytest.mark.parametrize(
    ("method", "reason", "counted"),
    [
        ("join", "NoCUDA", 0),
        ("join", "RendezvousFailed", 0),
        ("verify", "VerificationFailed", 0),
        ("enter", "ActorFailed", 1),
    ],
)
@on_virtual_time
async def test_an_error_in_a_step_counts_only_if_it_is_the_users(method, reason, counted):
    group = ScriptedGroup()
    group.inject(method, 2, FormationError(reason, "it went wrong", "Traceback"))
    await group.until(group.failure)
    assert group.failure() == (reason, 2, counted)
    failure = group.role().trouble
    assert (failure.pod, failure.log_tail) == ("worker-1", "Traceback")
    await group.until_all_ready()
    assert (group.role().epoch, group.role().trouble) == (2, None)


@on_virtual_time
async def test_a_step_that_always_fails_is_tried_ever_more_slowly_and_never_fails_the_group():
    group = ScriptedGroup(charge_limit=0)
    group.inject("join", 0, FormationError("NoCUDA", "no GPU"), times=math.inf)
    await group.until(lambda: group.role().epoch == 9)
    starts = [call.time for call in group.calls("open_store")]
    pauses = [round(later - earlier) for earlier, later in itertools.pairwise(starts)]
    assert pauses == [0, 1, 2, 4, 8, 16, 30]


@on_virtual_time
async def test_pods_that_were_too_slow_are_not_tried_again_until_one_is_replaced():
    group = ScriptedGroup(min_bus_bandwidth=2 * 10**9)
    group.runtime.slow_node = SlowNode("node-1", 2, 10**9, 4 * 10**9)
    await group.until(group.failure)
    assert group.failure() == ("SlowFabric", 2, 0)
    group.runtime.bus_bandwidth = 4 * 10**9
    await asyncio.sleep(100)
    assert (group.role().step, group.role().epoch) == (Step.WAITING, 1)
    group.replace_pod(1)
    await group.until_all_ready()
    assert group.role().verification.bus_bandwidth == 4 * 10**9


@on_virtual_time
async def test_a_fabric_check_that_times_out_is_a_slow_fabric():
    group = ScriptedGroup(min_bus_bandwidth=1, rendezvous_seconds=5)
    group.inject("qualify", 1, BLOCK)
    await group.until(group.failure)
    assert group.failure() == ("SlowFabric", None, 0)
    assert (
        "too slow to measure: ranks 0-3 had not finished after 50 s" in group.role().trouble.message
    )


@on_virtual_time
async def test_calls_that_come_before_the_role_is_ready_wait_and_then_run_in_order():
    group = ScriptedGroup()
    first, second = await asyncio.gather(group.call(b"a"), group.call(b"b", rank=2))
    assert (first.values, second.values) == ((b"0:a", b"1:a", b"2:a", b"3:a"), (b"2:b",))
    assert [call.args[2].payload for call in group.calls("execute")] == [b"a"] * 4 + [b"b"]


@pytest.mark.parametrize(("size", "copies"), [(1000, 0), (200_000, 1)])
@on_virtual_time
async def test_only_a_large_request_goes_through_the_object_store_and_only_once(size, copies):
    group = await formed()
    result = await group.call(b"x" * size)
    assert result.values == tuple(b"%d:" % rank + b"x" * size for rank in range(4))
    assert len(group.runtime.shared) == copies


@on_virtual_time
async def test_a_call_that_times_out_gives_its_output_and_is_interrupted_in_the_same_epoch():
    group = await formed()
    group.inject("execute", 3, BLOCK)
    group.ranks()[3].output = b"step 1\n"
    assert (await group.call(timeout=5)).kind is ResultKind.TIMED_OUT
    assert group.output == [(3, b"step 1\n")]
    assert (await group.call()).kind is ResultKind.DONE
    assert group.role().epoch == 1


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 2)])
@on_virtual_time
async def test_a_resize_replaces_every_process_and_is_no_failure(before, after):
    group = await formed(role(replicas=before))
    old = group.ranks()
    group.resize(after)
    await group.until_all_ready()
    assert [process.info.world_size for process in group.ranks()] == [2 * after] * (2 * after)
    assert group.failure() is None
    await group.until(lambda: not any(process.alive for process in old))


@on_virtual_time
async def test_no_report_pairs_a_new_pod_with_the_ready_of_the_old_one():
    group = await formed(role("first"), role())
    group.replace_pod(1)
    placement = placement_digest(group.spec().pods)
    await group.until_formed_again()
    roles = [report.roles[1] for report in group.history]
    assert {r.epoch for r in roles if r.placement == placement and r.step is Step.READY} == {3}


@on_virtual_time
async def test_a_reset_ends_the_running_call_replaces_every_process_and_is_no_failure():
    group = await formed()
    old = group.ranks()
    group.inject("execute", 0, BLOCK)
    running = group.call()
    await group.until(lambda: old[0].call)
    group.coordinator.send(Reset("worker"))
    assert (await running).kind is ResultKind.REFORMED
    await group.until_all_ready()
    assert not any(process.alive for process in old)
    assert (group.role().epoch, group.failure()) == (2, None)


@pytest.mark.parametrize("step", [*FORMING, Step.READY])
@on_virtual_time
async def test_a_stop_at_any_step_ends_every_process_and_cannot_be_undone(step):
    group = ScriptedGroup()
    await group.until_step(step)
    await group.coordinator.stop()
    group.configure(stop=False)
    await asyncio.sleep(30)
    assert (group.role().step, group.failure(), group.live_processes()) == (Step.STOPPED, None, [])
    result = await group.call()
    assert (result.kind, result.message) == (ResultKind.UNAVAILABLE, "role worker is stopped")


@on_virtual_time
async def test_at_a_stop_the_ranks_destroy_their_group_but_a_stuck_one_is_not_waited_for():
    group = await formed()
    group.inject("leave", 3, lambda _: asyncio.sleep(1000))
    group.configure(stop=True)
    assert await group.until_step(Step.STOPPED) < 3
    assert [process.step for process in group.ranks()] == [None, None, None, "enter"]
    assert group.live_processes() == []


@on_virtual_time
async def test_a_group_stops_when_it_has_had_no_call_for_its_idle_time():
    group = await formed(idle_seconds=60)
    last_call = now() + 30
    await group.coordinator.stop_when_idle(lambda: min(now(), last_call))
    assert now() - last_call == pytest.approx(60, abs=1.5)
    assert (group.report.idle, group.role().step) == (True, Step.STOPPED)
    assert "because the group was idle" in (await group.call()).message


@on_virtual_time
async def test_the_time_before_a_group_is_ready_is_not_idle_time():
    group = ScriptedGroup(idle_seconds=10, rendezvous_seconds=50)
    group.inject("join", 0, BLOCK)
    stopping = asyncio.create_task(group.coordinator.stop_when_idle(lambda: 0.0))
    await group.until_all_ready()
    assert await group.until(lambda: group.report.idle) == pytest.approx(10, abs=1.5)
    await stopping


@on_virtual_time
async def test_the_log_names_each_step_and_the_failure(caplog):
    group = await formed()
    with caplog.at_level(logging.INFO):
        group.ranks()[1].die()
        await group.until_formed_again()
    assert caplog.messages[:3] == [
        "Role worker, epoch 1: Diagnosing",
        "RankDied: Rank 1 in pod worker-0 on node node-0: its process was killed, or exited",
        "Role worker, epoch 2: Preparing",
    ]
