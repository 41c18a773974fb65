"""Calls to a role that is large enough to have relays. Here 6 ranks are, with 4 for each relay."""

import asyncio

import pytest

from kubecollective_worker.contracts.calls import (
    OutputChunk,
    RankException,
    RankOutcome,
    Reply,
    ResultKind,
)
from kubecollective_worker.contracts.errors import FormationError
from kubecollective_worker.contracts.limits import MAX_UNSENT_OUTPUT_BYTES, MIB
from kubecollective_worker.contracts.protocol import WRONG_VALUES, Step
from kubecollective_worker.coordinator import rank_calls
from kubecollective_worker.coordinator.relay_client import SILENT_SECONDS
from kubecollective_worker.sequencing.output import OMISSION, OutputBudget
from tests.unit.coordinator.fake_actors import BLOCK, PEER_ERROR, FakeRelay
from tests.unit.coordinator.scripted_group import formed, role
from tests.unit.coordinator.virtual_time import now, on_virtual_time

RANKS = range(6)


@pytest.fixture(autouse=True)
def small_relays(monkeypatch):
    monkeypatch.setattr(rank_calls, "MAX_DIRECT_RANKS", 4)
    monkeypatch.setattr(rank_calls, "RANKS_PER_RELAY", 5)


def relays(group):
    actors = (actor for container in group.runtime.containers for actor in container.live_actors)
    return [actor for actor in actors if isinstance(actor, FakeRelay)]


def output_of(group, rank):
    return b"".join(data for printer, data in group.output if printer == rank)


def take(seconds):
    return lambda _: asyncio.sleep(seconds)


async def assert_a_call_succeeds(group, payload=b"next"):
    result = await group.call(payload)
    assert result.values == tuple(b"%d:%s" % (rank, payload) for rank in RANKS), result


@on_virtual_time
async def test_only_a_large_role_has_relays_and_they_end_with_their_epoch():
    assert not relays(await formed(role(replicas=2)))
    group = await formed(role(replicas=3))
    before = relays(group)
    assert [relay.container for relay in before] == [group.container(0), group.container(2)]
    group.ranks()[3].die()
    await group.until_formed_again()
    assert len(relays(group)) == 2 and not set(before) & set(relays(group))
    await assert_a_call_succeeds(group)
    group.configure(stop=True)
    await group.until_step(Step.STOPPED)
    assert not relays(group)


@on_virtual_time
async def test_values_are_in_rank_order_whenever_the_ranks_finish():
    group = await formed(role(replicas=3))
    for rank, seconds in {0: 2 * SILENT_SECONDS, 2: 0.05, 3: 1, 4: 0.3}.items():
        group.inject("execute", rank, take(seconds))
    await assert_a_call_succeeds(group, b"first")
    batches = len(group.calls("next_batch"))
    await assert_a_call_succeeds(group, bytes(5 * MIB))
    assert len(group.runtime.shared) == 1
    assert len(group.calls("next_batch")) == batches + 1, "20 MiB came in one batch"
    assert (await group.call(b"one", rank=5)).values == (b"5:one",)


@on_virtual_time
async def test_on_nccl_only_the_ranks_whose_gpus_are_busy_are_told_to_wait_for_them():
    group = await formed(role(backend="nccl", replicas=3))
    process = group.ranks()[1]

    async def execute(epoch, call, request, ended_links):
        if not request.resume:
            return RankOutcome(Reply(b""), gpu_busy=True)
        return await asyncio.sleep(3, RankOutcome(Reply(b"1:next")))

    process.execute = execute
    await assert_a_call_succeeds(group)
    assert sum(call.actor in group.ranks() for call in group.calls("execute")) == len(RANKS) + 1


@on_virtual_time
async def test_a_timeout_names_only_the_late_rank_and_interrupts_it():
    group = await formed(role(replicas=3))
    group.inject("execute", 2, BLOCK)
    result = await group.call(timeout=1)
    assert result.kind is ResultKind.TIMED_OUT
    assert result.message.startswith("rank 2 had not finished")
    await assert_a_call_succeeds(group)
    assert group.role().epoch == 1


@on_virtual_time
async def test_the_cause_keeps_its_traceback_among_earlier_peer_errors_and_later_errors():
    group = await formed(role(replicas=3))
    for rank, process in enumerate(group.ranks()):
        text = PEER_ERROR if rank < 2 else "ValueError"
        error = RankException(text, f"traceback {rank}", b"%d" % rank, peer_error=rank < 2)

        async def execute(*_, error=error, delay=rank / 100 + (rank > 3)):
            return await asyncio.sleep(delay, RankOutcome(Reply(raised=error)))

        process.execute = execute
    result = await group.call()
    assert (result.rank, result.traceback, result.values) == (2, "traceback 2", (b"2",))
    assert "rank 3 raised too" in result.message


@pytest.mark.parametrize("reason", ["RankDied", "DeviceFailed"])
@on_virtual_time
async def test_a_rank_that_fails_behind_a_relay_is_named(reason):
    async def die(process):
        process.die()

    group = await formed(role(replicas=3))
    group.inject("execute", 3, die if reason == "RankDied" else FormationError(reason, "its GPU"))
    result = await group.call()
    assert (result.kind, result.rank) == (ResultKind.REFORMED, 3)
    assert group.failure() == (reason, 3, 1)


@on_virtual_time
async def test_wrong_values_name_every_rank_that_saw_them():
    group = await formed(role(replicas=3))
    for rank in (0, 1, 3, 5):
        group.inject("execute", rank, FormationError(WRONG_VALUES, "the all-reduce gave 7"))
    await group.call()
    await group.until(group.failure)
    assert group.report.last_failure.message.endswith(
        "ranks 0-1 on node node-0; rank 3 on node node-1; rank 5 on node node-2"
    )


@pytest.mark.parametrize("how", ["die", "freeze"])
@on_virtual_time
async def test_a_relay_that_is_lost_between_calls_costs_nothing(how):
    group = await formed(role(replicas=3))
    getattr(relays(group)[0], how)()
    await asyncio.sleep(SILENT_SECONDS + 10)
    await assert_a_call_succeeds(group)
    assert (group.role().epoch, group.failure()) == (1, None)


@pytest.mark.parametrize("how", ["die", "freeze"])
@pytest.mark.parametrize("after_seconds", [0, 0.5])
@on_virtual_time
async def test_a_relay_that_is_lost_in_a_call_fails_it_and_no_rank_is_blamed(how, after_seconds):
    group = await formed(role(replicas=3))
    processes, start = group.ranks(), now()
    group.inject("execute", 5, BLOCK)
    call = group.call(b"lost")
    await asyncio.sleep(after_seconds)
    getattr(relays(group)[1], how)()
    result = await call
    assert (result.kind, result.rank, result.values) == (ResultKind.UNAVAILABLE, None, ())
    assert now() - start < (1 if how == "die" else SILENT_SECONDS + 10)
    group.runtime.faults.clear()
    await assert_a_call_succeeds(group)
    assert group.ranks() == processes and group.failure() is None
    assert "pod worker-2 that relays calls" in group.report.recoveries[-1].message


@on_virtual_time
async def test_the_loss_of_a_relays_pod_is_reported_as_that():
    group = await formed(role(replicas=3))
    group.inject("execute", 5, BLOCK)
    call = group.call()
    await asyncio.sleep(1)
    group.restart_container(2)
    assert (await call).kind is ResultKind.REFORMED
    assert (group.failure()[0], group.report.last_failure.pod) == ("PodLost", "worker-2")


@on_virtual_time
async def test_output_arrives_during_a_call_and_a_flood_is_cut_with_a_note():
    group = await formed(role(replicas=3))
    group.inject("execute", 1, take(5))
    group.ranks()[0].output = bytes(MAX_UNSENT_OUTPUT_BYTES) + b"the end"
    group.ranks()[1].output = b"begun\n"
    call = group.call()
    await asyncio.sleep(1)
    assert output_of(group, 1) == b"begun\n"
    group.ranks()[1].output += b"done\n"
    await call
    assert output_of(group, 1) == b"begun\ndone\n"
    flood = output_of(group, 0)
    assert flood.startswith(OMISSION) and flood.endswith(b"the end")
    assert len(flood) < MAX_UNSENT_OUTPUT_BYTES // 2


def test_ranks_that_flood_take_no_output_from_one_that_prints_little():
    budget = OutputBudget(size=80, ranks=4)
    kept = [budget.fit(OutputChunk(7, bytes(size))) for size in (100, 100, 10, 100)]
    assert [(each.offset, len(each.data)) for each in kept] == [
        (57, 50),
        (97, 10),
        (7, 10),
        (97, 10),
    ]
