"""The coordinator on fake actors: late evidence, deadlines, and wrong values."""

import asyncio

import pytest

from kubecollective_worker.contracts.calls import ResultKind
from kubecollective_worker.contracts.errors import FormationError
from kubecollective_worker.contracts.protocol import WRONG_VALUES, Step
from kubecollective_worker.coordinator import deadlines
from kubecollective_worker.coordinator.epoch import LEAVING_SECONDS
from tests.unit.coordinator.fake_actors import BLOCK, PEER_ERROR
from tests.unit.coordinator.scripted_group import ScriptedGroup, formed, job, role
from tests.unit.coordinator.test_links import ROLES, link, links
from tests.unit.coordinator.virtual_time import now, on_virtual_time

WRONG = FormationError(WRONG_VALUES, "the all-reduce gave 7 at index 0, not 10")


def after(seconds, error=None):
    async def effect(_):
        await asyncio.sleep(seconds)
        if error:
            raise error

    return effect


@on_virtual_time
async def test_a_script_that_is_slow_to_exit_is_still_named_and_its_exit_code_holds():
    group = await formed(job(), fail_on_exit_codes=(42,))
    slow = group.ranks()[3]
    slow.leaving = True
    group.ranks()[0].die(code=1, log_tail=PEER_ERROR)
    await asyncio.sleep(20)
    slow.die(code=42)
    await group.until_step(Step.FAILED, seconds=1)
    assert group.failure() == ("NonZeroExit", 3, 0)


@on_virtual_time
async def test_a_script_that_left_the_others_and_runs_on_is_named_with_its_line():
    group = await formed(job())
    group.ranks()[3].leaving = True
    group.ranks()[0].die(code=1, log_tail=PEER_ERROR)
    assert await group.until(group.failure) > LEAVING_SECONDS
    assert group.failure() == ("ExitedEarly", 3, 1)
    assert group.report.last_failure.message.endswith("is at train.py:3")


@on_virtual_time
async def test_an_exit_is_named_without_waiting_for_a_pod_that_is_cut_off():
    group = await formed(job())
    group.container(1).set_reachable(False)
    group.ranks()[0].die(code=3)
    assert await group.until(group.failure) < 4
    assert group.failure() == ("NonZeroExit", 0, 1)


@on_virtual_time
async def test_a_pod_that_falls_silent_while_the_group_forms_spends_no_restart():
    group = ScriptedGroup(charge_limit=0)
    group.inject("join", 0, BLOCK)
    await group.until_step(Step.RENDEZVOUS)
    group.container(1).set_reachable(False)
    await group.until(group.failure)
    assert group.failure() == ("PodUnreachable", None, 0)
    group.container(1).set_reachable(True)
    await group.until_all_ready()


@pytest.mark.parametrize("spec", [job(), role()], ids=["job", "warm"])
@on_virtual_time
async def test_a_rank_that_does_not_come_to_create_a_group_is_named_with_its_line(spec):
    group = await formed(spec, hang_seconds=60)
    for rank in (0, 1, 3):
        group.ranks()[rank].joining_since = now()
    assert await group.until(group.failure) == pytest.approx(61, abs=1.5)
    assert group.failure() == ("Hang", 2, 1)
    assert group.report.last_failure.message.endswith(
        "init_process_group has waited for 60 s. These did not enter it: rank 2 at train.py:2"
    )


@on_virtual_time
async def test_ranks_that_have_all_come_may_take_any_time_to_connect():
    group = await formed(job(), hang_seconds=10)
    for process in group.ranks():
        process.joining_since = now()
    await asyncio.sleep(100)
    assert (group.failure(), group.role().epoch) == (None, 1)


@on_virtual_time
async def test_a_rendezvous_that_times_out_names_the_rank_that_did_not_come():
    async def wait_in_init(process):
        process.joining_since = now()

    group = ScriptedGroup(rendezvous_seconds=20)
    for rank in range(4):
        group.inject("join", rank, BLOCK if rank == 1 else wait_in_init)
    await group.until(group.failure)
    assert group.failure() == ("RendezvousTimeout", 1, 0)
    assert group.report.last_failure.message.endswith("rank 1 at train.py:1")


@on_virtual_time
async def test_an_actor_that_is_not_ready_long_after_the_others_is_named_with_its_line():
    group = ScriptedGroup(hang_seconds=30)
    group.inject("enter", 2, BLOCK)
    await group.until_step(Step.LAUNCHING)
    assert await group.until(group.failure) == pytest.approx(31, abs=1.5)
    assert group.failure() == ("Hang", 2, 1)
    assert group.report.last_failure.message.endswith("after the others: rank 2 at train.py:2")
    await group.until_all_ready()


@on_virtual_time
async def test_actors_that_are_all_slow_come_to_no_harm_and_neither_does_one_that_is_built_anew():
    group = ScriptedGroup(hang_seconds=30)
    for rank in range(4):
        group.inject("enter", rank, after(100 + 20 * rank), times=2 if rank == 0 else 1)
    await group.until_all_ready(seconds=200)
    assert group.failure() is None
    group.ranks()[0].die()
    assert await group.until_formed_again() > 100
    assert group.failure() == ("RankDied", 0, 1)


@on_virtual_time
async def test_an_actors_time_runs_only_once_the_link_that_it_may_wait_for_has_formed():
    group = ScriptedGroup(*ROLES, links=links(), hang_seconds=30, rendezvous_seconds=300)
    group.inject("join", 0, after(200), name="rollout")
    group.inject("enter", 1, BLOCK, name="trainer")
    assert await group.until(group.failure, seconds=300) > 200 + 30
    assert group.failure() == ("Hang", 1, 1)


@on_virtual_time
async def test_the_actor_of_a_lone_rank_has_a_deadline_too(monkeypatch):
    monkeypatch.setattr(deadlines, "ALL_ACTORS_SECONDS", 100)
    group = ScriptedGroup(role(replicas=1, ranks_per_pod=1), hang_seconds=30)
    group.inject("enter", 0, BLOCK)
    assert await group.until(group.failure) > 100
    assert group.failure() == ("Hang", 0, 1)


@pytest.mark.parametrize("step", ["verify", "qualify"])
@pytest.mark.parametrize("spec", [job(), role()], ids=["job", "warm"])
@on_virtual_time
async def test_wrong_values_name_all_who_saw_them_and_those_pods_are_not_tried_again(spec, step):
    group = ScriptedGroup(spec, min_bus_bandwidth=1)
    group.inject(step, 1, FormationError("VerificationFailed", PEER_ERROR))
    group.inject(step, 0, after(0.5, WRONG))
    group.inject(step, 3, after(1, WRONG))
    await asyncio.sleep(200)
    assert (group.failure(), group.role().step) == ((WRONG_VALUES, None, 0), Step.WAITING)
    assert group.role().trouble.message.endswith("rank 0 on node node-0; rank 3 on node node-1")
    group.replace_pod(1)
    await group.until_all_ready()


@on_virtual_time
async def test_wrong_values_in_the_fabric_check_stop_the_role():
    group = await formed()
    group.inject("execute", 2, WRONG)
    result = await group.call()
    assert (result.kind, result.rank) == (ResultKind.RAISED, 2)
    await asyncio.sleep(200)
    assert (group.failure(), group.role().step) == ((WRONG_VALUES, 2, 0), Step.WAITING)


@on_virtual_time
async def test_wrong_values_on_a_link_stop_the_role_of_the_rank_that_saw_them():
    group = ScriptedGroup(*ROLES, links=links())
    group.inject("join_link", 1, WRONG, name="rollout")
    await asyncio.sleep(200)
    assert (group.failure(), group.report.last_failure.role) == ((WRONG_VALUES, 1, 0), "rollout")
    assert all(each.step is not Step.READY for r in group.history for each in r.links)
    assert (link(group).step, group.role("rollout").step) == (Step.WAITING, Step.WAITING)
