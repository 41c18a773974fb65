"""A rank that waits at a debugger's prompt is no hang and no stall."""

import asyncio

from tests.unit.coordinator.scripted_group import formed, job, role
from tests.unit.coordinator.test_training import stop_all
from tests.unit.coordinator.virtual_time import on_virtual_time


@on_virtual_time
async def test_a_hang_in_any_role_counts_only_from_when_the_prompt_is_left():
    group = await formed(role(), role("server"), hang_seconds=30)
    group.ranks("server")[3].at_prompt = True
    group.hang(absent_rank=0)
    await asyncio.sleep(500)
    assert group.failure() is None
    group.ranks("server")[3].at_prompt = False
    assert 29 <= await group.until(group.failure) < 34
    assert group.failure() == ("Hang", 0, 1)


@on_virtual_time
async def test_a_job_reports_its_breakpoint_at_once_and_stalls_only_after_it(monkeypatch):
    monkeypatch.setenv("KUBECOLLECTIVE_GROUP", "train")
    monkeypatch.setenv("KUBECOLLECTIVE_NAMESPACE", "ml")
    group = await formed(job("trainer"), stall_seconds=60)
    stop_all(group, "trainer")
    group.ranks("trainer")[2].at_prompt = True
    await asyncio.sleep(3)
    stall = group.role("trainer").progress.stall
    assert stall.message.endswith("kubectl collective debug train -r 2 --role trainer -n ml")
    await asyncio.sleep(500)
    assert (group.failure(), group.role("trainer").progress.stall) == (None, stall)
    group.ranks("trainer")[2].at_prompt = False
    await asyncio.sleep(3)
    assert not group.role("trainer").progress.stall
    assert 55 <= await group.until(group.failure) < 62


@on_virtual_time
async def test_a_breakpoint_that_follows_a_stall_is_a_new_stall():
    group = await formed(job("trainer"))
    stop_all(group, "trainer")
    await asyncio.sleep(200)
    first = group.role("trainer").progress.stall
    group.ranks("trainer")[2].at_prompt = True
    await asyncio.sleep(3)
    second = group.role("trainer").progress.stall
    assert second.message.startswith("At a breakpoint: rank 2.")
    assert second.since - first.since > 100


@on_virtual_time
async def test_a_rank_that_dies_beside_a_prompt_is_still_a_failure():
    group = await formed(job())
    group.ranks()[0].at_prompt = True
    await asyncio.sleep(3)
    group.ranks()[3].die(code=1)
    await group.until_formed_again()
    assert group.failure() == ("NonZeroExit", 3, 1)
