"""The coordinator on fake actors: a role that runs a command."""

import asyncio

import pytest

from kubecollective_worker.contracts.errors import RoleUnavailable
from kubecollective_worker.contracts.lease import LONG
from kubecollective_worker.contracts.protocol import Step
from kubecollective_worker.coordinator.epoch import CAUSE_TIMEOUT_SECONDS
from tests.unit.coordinator.fake_actors import PEER_ERROR
from tests.unit.coordinator.scripted_group import formed, job
from tests.unit.coordinator.virtual_time import on_virtual_time


@on_virtual_time
async def test_a_job_starts_on_verified_pods_with_no_other_process_and_takes_no_calls():
    group = await formed(job())
    assert group.steps()[-3:] == [(1, Step.VERIFYING), (1, Step.LAUNCHING), (1, Step.READY)]
    assert len(group.ranks()) == 4
    assert set(group.live_processes()) == set(group.ranks())
    (launch,) = {process.launch for process in group.ranks()}
    assert (launch.command, launch.restarts) == (("python", "train.py"), 0)
    assert str(launch.master) == group.role().master_address
    with pytest.raises(RoleUnavailable, match="runs a command"):
        group.call()


@on_virtual_time
async def test_a_job_succeeds_when_its_last_rank_exits_with_0():
    group = await formed(job())
    *others, last = group.ranks()
    for process in others:
        process.die(code=0)
    await asyncio.sleep(30)
    assert group.role().step is Step.READY
    last.die(code=0)
    await group.until_step(Step.SUCCEEDED)
    assert group.failure() is None


@on_virtual_time
async def test_a_failed_job_is_stopped_and_started_again_with_its_count_and_a_new_port():
    # An earlier coordinator has counted two restarts.
    group = await formed(job(), max_restarts=5, charge_limit=3)
    old = group.ranks()
    old[2].die(code=1, log_tail="ValueError")
    await group.until_formed_again()
    assert (group.failure(), group.report.last_failure.exit_code) == (("NonZeroExit", 2, 1), 1)
    assert [step for epoch, step in group.steps() if epoch == 2] == [Step.LAUNCHING, Step.READY]
    assert not any(process.alive for process in old)
    before, after = old[0].launch, group.ranks()[0].launch
    assert (before.restarts, after.restarts, after.max_restarts) == (2, 3, 5)
    assert after.master != before.master


@on_virtual_time
async def test_a_launchers_refusal_is_final_and_names_no_rank():
    group = await formed(job())
    group.ranks()[2].die(code=78, refusal="its launcher asks for 3")
    await group.until_step(Step.FAILED)
    failure = group.report.last_failure
    assert (failure.reason, failure.rank, group.report.charged) == ("WrongLauncher", None, 0)
    assert failure.message == "Role worker: its launcher asks for 3"


@on_virtual_time
async def test_a_job_on_a_new_pod_is_verified_again():
    group = await formed(job())
    group.replace_pod(0)
    await group.until_formed_again()
    assert (2, Step.VERIFYING) in group.steps()


@on_virtual_time
async def test_a_fatal_exit_code_fails_the_job_at_once_and_stops_its_other_ranks():
    group = await formed(job(), fail_on_exit_codes=(42,))
    group.ranks()[1].die(code=42)
    await group.until(lambda: not group.live_processes())
    assert (group.role().step, group.role().epoch) == (Step.FAILED, 1)
    assert group.failure() == ("NonZeroExit", 1, 0)


@on_virtual_time
async def test_a_peer_error_that_arrives_before_its_cause_is_not_blamed():
    group = await formed(job())
    ranks = group.ranks()
    ranks[0].die(code=1, log_tail=PEER_ERROR)
    await asyncio.sleep(CAUSE_TIMEOUT_SECONDS - 1)
    assert group.role().step is Step.DIAGNOSING
    ranks[3].die(code=137, out_of_memory=True)
    assert await group.until(group.failure) < 0.1
    assert group.failure() == ("OOMKilled", 3, 1)


@on_virtual_time
async def test_a_peer_error_whose_cause_never_shows_is_blamed_after_a_wait():
    group = await formed(job())
    group.ranks()[1].die(code=1, log_tail=PEER_ERROR)
    assert await group.until(group.failure) == pytest.approx(CAUSE_TIMEOUT_SECONDS, abs=0.1)
    assert group.failure() == ("NonZeroExit", 1, 1)


@on_virtual_time
async def test_a_peer_error_from_a_pod_that_is_cut_off_waits_until_that_pod_is_unreachable():
    group = await formed(job())
    group.container(1).set_reachable(False)
    group.ranks()[0].die(code=1, log_tail=PEER_ERROR)
    await group.until(group.failure)
    assert group.failure() == ("PodUnreachable", None, 1)


@on_virtual_time
async def test_torchs_own_timeout_is_a_hang_of_the_rank_that_the_others_waited_for():
    group = await formed(job())
    group.hang(absent_rank=1)
    group.ranks()[2].die(code=134, log_tail="Watchdog caught collective operation timeout")
    await group.until(group.failure)
    assert group.failure() == ("Hang", 1, 1)


@on_virtual_time
async def test_a_job_that_its_agent_stopped_has_not_succeeded_and_restarts_without_a_count():
    group = await formed(job())
    for process in group.ranks():
        process.die(code=0, stopped_by_agent=True)
    await group.until_formed_again()
    assert group.failure() is None


@on_virtual_time
async def test_a_pod_is_abandoned_only_after_its_agent_has_stopped_the_job():
    group = await formed(job(), grace_seconds=15)
    group.container(1).set_reachable(False)
    assert await group.until(lambda: group.role().abandoned) > LONG.stop_at + 15
    assert group.live_processes() == []
