"""The coordinator on fake actors: a job's time to save, and one attempt at a time.

A `FakeJob` asserts, as it starts, that no process of an earlier attempt lives.
"""

import asyncio
from dataclasses import replace

import pytest

from kubecollective_worker.contracts.protocol import LEASE_SECONDS, Step
from kubecollective_worker.coordinator.pod_monitor import ABANDON_SECONDS, MISSED_HEARTBEATS
from kubecollective_worker.coordinator.pool import Pool
from tests.unit.coordinator.scripted_group import formed, job
from tests.unit.coordinator.virtual_time import now, on_virtual_time


async def saving_job(save_seconds=50, **fields):
    group = await formed(job(stop_seconds=90), grace_seconds=5, **fields)
    for process in group.ranks():
        process.save_seconds = save_seconds
    return group, group.ranks()


def preempt(group):
    group.container(1).drain()
    group.replace_pod(1)


ON_PURPOSE = {
    "preemption": preempt,
    "a pod that is replaced before it gets SIGTERM": lambda group: group.replace_pod(1),
    "fewer pods": lambda group: group.resize(1),
    "more pods": lambda group: group.resize(3),
    "reset": lambda group: group.coordinator.role("worker").reset(),
}


@pytest.mark.parametrize("stop", ON_PURPOSE.values(), ids=ON_PURPOSE)
@on_virtual_time
async def test_every_rank_gets_the_stop_time_and_the_next_attempt_waits_for_them(stop):
    group, old = await saving_job()
    stop(group)
    assert 50 <= await group.until(lambda: (2, Step.READY) in group.steps()) < 60
    assert [process.grace for process in old] == [90] * 4
    assert group.report.charged == 0


@on_virtual_time
async def test_a_changed_stop_time_applies_to_the_job_that_runs():
    group, old = await saving_job()
    group.change_role(replace(group.spec(), stop_seconds=600))
    await group.coordinator.stop()
    assert [process.grace for process in old] == [600] * 4


@on_virtual_time
async def test_a_failure_gives_the_other_ranks_only_the_short_grace_period():
    group, old = await saving_job()
    old[0].die(code=1)
    assert await group.until_formed_again() < 10
    assert [process.grace for process in old[1:]] == [5] * 3


@pytest.mark.parametrize(("save_seconds", "stopped_after"), [(50, 50), (500, 90)])
@on_virtual_time
async def test_a_group_is_stopped_once_its_job_has_saved_also_in_a_terminating_pod(
    save_seconds, stopped_after
):
    group, old = await saving_job(save_seconds)
    group.container(1).drain()
    await asyncio.sleep(0.5)
    start = now()
    await group.coordinator.stop()
    assert now() - start == pytest.approx(stopped_after, abs=2)
    assert [(process.grace, process.alive) for process in old] == [(90, False)] * 4


@on_virtual_time
async def test_a_pod_that_its_kubelet_stops_is_abandoned_only_after_its_stop_time():
    group, _ = await saving_job(save_seconds=80)
    group.container(1).drain()
    await asyncio.sleep(90)
    waited = await group.until(lambda: group.role().abandoned)
    assert waited == pytest.approx(ABANDON_SECONDS, abs=2)
    assert (group.role().joined, group.role().answering) == (False, "11")


@on_virtual_time
async def test_a_pod_that_falls_silent_while_it_saves_is_reported_at_once():
    group, _ = await saving_job(save_seconds=80)
    group.container(1).drain()
    await asyncio.sleep(30)
    group.container(1).set_reachable(False)
    assert await group.until(lambda: group.role().answering == "10") < MISSED_HEARTBEATS + 2
    assert await group.until(lambda: group.role().abandoned) < ABANDON_SECONDS + 2


async def replace_a_pod_that_is_cut_off():
    group, old = await saving_job(save_seconds=500)
    group.container(1).set_reachable(False)
    group.replace_pod(1)
    for process in old[:2]:
        process.die(code=1)
    return await group.until_formed_again()


@on_virtual_time
async def test_the_job_of_a_pod_that_was_cut_off_and_replaced_is_waited_out():
    assert LEASE_SECONDS - 2 < await replace_a_pod_that_is_cut_off() < LEASE_SECONDS + 4


def test_a_second_attempt_would_be_caught(monkeypatch):
    monkeypatch.setattr(Pool, "until_others_stop", lambda _: asyncio.sleep(0))
    with pytest.raises(AssertionError, match="two attempts"):
        on_virtual_time(replace_a_pod_that_is_cut_off)()


@on_virtual_time
async def test_the_job_of_a_pod_whose_container_has_ended_is_not_waited_out():
    group, _ = await saving_job(save_seconds=0)
    group.container(1).crash()
    await group.until_step(Step.WAITING)
    group.replace_pod(1)
    assert await group.until_formed_again() < 5
