"""The coordinator on fake actors: every re-formation and every replaced process has a cause."""

import asyncio

import pytest

from kubecollective_worker.contracts.protocol import MAX_RECOVERIES, Step
from tests.unit.coordinator.scripted_group import formed, job, role
from tests.unit.coordinator.virtual_time import on_virtual_time


def recoveries(group):
    return [(each.reason, each.message) for each in group.report.recoveries]


def abandon(group, cause="rank 1 raised NameError"):
    group.coordinator.role("worker").abandon(group.role().epoch, cause)


@pytest.mark.parametrize("spec", [role(), role(backend="nccl"), job()], ids=["gloo", "nccl", "job"])
@on_virtual_time
async def test_a_failure_is_one_recovery_with_the_failures_own_words_and_time(spec):
    group = await formed(spec)
    assert recoveries(group) == []
    group.ranks()[2].die(code=1)
    await group.until_formed_again()
    (recovery,), failure = group.report.recoveries, group.report.last_failure
    assert (recovery.message, recovery.time) == (failure.message, failure.time)
    if not spec.command:
        assert (await group.coordinator.role("worker").formed()).state_cause == failure.message


@pytest.mark.parametrize(
    ("act", "reason", "cause"),
    [
        (abandon, "CallFailed", "rank 1 raised NameError"),
        (lambda g: g.coordinator.role("worker").reset(), "Reset", "a user asked for a reset"),
        (lambda g: g.resize(3), "Resized", "it went from 2 to 3 pods"),
        (lambda g: g.resize(1), "Resized", "it went from 2 to 1 pods"),
    ],
)
@on_virtual_time
async def test_a_formation_without_a_failure_has_its_cause_too(act, reason, cause):
    group = await formed()
    act(group)
    await group.until(lambda: (2, Step.READY) in group.steps())
    assert recoveries(group) == [(reason, f"Role worker forms again: {cause}")]
    assert (await group.coordinator.role("worker").formed()).cause == cause


@on_virtual_time
async def test_a_rank_that_is_only_slow_to_leave_is_named_when_it_is_replaced():
    group = await formed()
    group.inject("leave", 3, lambda _: asyncio.sleep(1000))
    abandon(group)
    await group.until_formed_again()
    _, (reason, message) = recoveries(group)
    state_cause = (await group.coordinator.role("worker").formed()).state_cause
    assert (reason, message) == ("ProcessReplaced", f"Role worker: {state_cause}")
    assert state_cause.startswith("the process of rank 3 in pod worker-1 on node node-1 was")
    assert "leave" in state_cause


@on_virtual_time
async def test_only_the_latest_recoveries_are_kept_and_their_numbers_go_on():
    group = await formed()
    for _ in range(MAX_RECOVERIES + 2):
        abandon(group)
        await group.until_formed_again()
    assert [each.number for each in group.report.recoveries] == list(range(3, MAX_RECOVERIES + 3))
