"""When the sequencer runs the function from `on_formed`, and when it has models reset."""

import dataclasses

import pytest

from kubecollective.client.on_formed import pack_on_formed
from kubecollective_worker.contracts.builtin_calls import BuiltinCall
from kubecollective_worker.contracts.calls import RankOutcome, Reply, ResultKind
from kubecollective_worker.pickling import pickler
from tests.unit.test_sequencer import (
    CAUSE,
    KILLED,
    FakeRole,
    in_event_loop,
    interrupted,
    raised,
    returned,
    until,
)


def payloads(role):
    return [request.payload for rank, request in role.sent if rank == 0]


async def register(role, payload=b"rebuild", **options):
    future = role.submit(payload, builtin=BuiltinCall.ON_FORMED.value, **options)
    await until(lambda: payloads(role)[-1:] == [payload])
    await role.finish(returned(), returned())
    assert (await future).kind is ResultKind.DONE


async def running_again(**options):
    """A role whose ranks were replaced, and which now runs its function with no call waiting."""
    role = FakeRole()
    await register(role, **options)
    role.end(KILLED, state_lost=True)
    await until(lambda: role.running)
    return role


@in_event_loop
async def test_it_runs_before_the_calls_that_wait_and_lost_state_is_still_reported():
    role = await running_again(seen_epoch=1, code={"digest": b"zip"})
    assert role.sent[-1][1].code == {"digest": b"zip"}
    waiting = role.submit(seen_epoch=1)
    await role.finish(returned(), returned())
    assert (await waiting).kind is ResultKind.REFORMED
    await role.assert_next_call_succeeds()
    assert payloads(role) == [b"rebuild", b"rebuild", b"next"]


@in_event_loop
async def test_one_that_fails_at_once_is_not_kept():
    role = FakeRole()
    future = role.submit(b"rebuild", builtin=BuiltinCall.ON_FORMED.value)
    await role.finish(None, raised())
    assert (await future).kind is ResultKind.RAISED
    await role.assert_next_call_succeeds()
    assert (payloads(role), role.abandoned) == ([b"rebuild", b"next"], [1])


@in_event_loop
async def test_a_failure_and_lost_state_cost_one_call_together():
    role = await running_again()
    await role.finish(raised(), raised())
    result = await role.submit(seen_epoch=1)
    assert result.kind is ResultKind.REFORMED
    assert "has been removed: rank 0 raised ValueError: no" in result.message
    await role.assert_next_call_succeeds()


@pytest.mark.parametrize(("python", "values"), [("3.4", (b"bytecode",)), ("3.5", ())])
@in_event_loop
async def test_its_pickled_exception_reaches_no_caller_with_another_python(python, values):
    role = await running_again(caller_python="3.4")
    outcome = RankOutcome(Reply(raised=dataclasses.replace(CAUSE, pickled=b"bytecode")))
    await role.finish(outcome, outcome)
    result = await role.submit(caller_python=python)
    assert (result.kind, result.values) == (ResultKind.RAISED, values)


@in_event_loop
async def test_one_that_loses_its_ranks_twice_in_a_row_is_removed():
    role = await running_again()
    role.end(KILLED, state_lost=True)
    await until(lambda: role.running)
    role.end(KILLED, state_lost=True)
    assert "has been removed: rank 1 failed" in (await role.submit()).message
    await role.assert_next_call_succeeds()
    assert payloads(role) == [b"rebuild"] * 3 + [b"next"]


@in_event_loop
async def test_its_timeout_applies_to_each_run():
    role = await running_again(timeout=0.5)
    assert "has been removed: it timed out" in (await role.submit()).message


@pytest.mark.parametrize("replaced", [False, True])
@in_event_loop
async def test_one_that_is_stuck_can_be_removed_or_replaced(replaced):
    role = await running_again()
    if replaced:
        await register(role, b"other")
    else:
        removal = role.submit(builtin=BuiltinCall.REMOVE_ON_FORMED.value)
        assert (await removal).kind is ResultKind.DONE
    await role.assert_next_call_succeeds()
    assert payloads(role) == [b"rebuild"] * 2 + [b"other"] * replaced + [b"next"]


@in_event_loop
async def test_a_role_that_has_stopped_leaves_no_task():
    role = FakeRole()
    await register(role)
    await until(role.sequencer._worker.done)
    before, role.unavailable = role.sequencer._worker, "it has failed"
    role.end()
    await until(lambda: role.sequencer._worker is not before and role.sequencer._worker.done())
    assert payloads(role) == [b"rebuild"]


def test_a_runtime_that_ignores_the_name_of_the_call_says_what_to_upgrade():
    function, args, kwargs = pickler.loads(pack_on_formed(print, (), {}, None).payload)
    with pytest.raises(LookupError, match=r"has no on_formed\. Upgrade"):
        function(None, *args, **kwargs)


@in_event_loop
async def test_models_left_mid_step_are_reset_by_the_next_call_that_begins_on_all_ranks():
    role = FakeRole()
    failed = role.submit()
    await role.finish(returned(), RankOutcome(Reply(raised=CAUSE, mid_step=True)))
    assert (await failed).message.endswith("begin the step again.")
    for options, outcomes in (
        ({"rank": 0}, [returned()]),
        ({}, [interrupted(), RankOutcome(None)]),
        ({}, [returned(), returned()]),
        ({}, [returned(), returned()]),
    ):
        future = role.submit(**options)
        await role.finish(*outcomes)
        await future
    resets = [request.reset_models for rank, request in role.sent if rank == 0]
    assert resets == [False, False, True, True, False]
