"""One rank may return the whole limit, and no more than the limit ever reaches the coordinator."""

import asyncio
from functools import partial

import pytest

from kubecollective_worker.contracts.calls import RankException, RankOutcome, Reply, ResultKind
from kubecollective_worker.contracts.limits import MAX_RESULT_BYTES, MIB
from tests.unit.coordinator.scripted_group import formed, role
from tests.unit.coordinator.virtual_time import on_virtual_time


class Results:
    """Makes each rank of a scripted group return `sizes[rank]` bytes, as its executor would."""

    def __init__(self, group, sizes):
        self.held, self.requests, self.returned = {}, 0, 0
        self.before_release = lambda: asyncio.sleep(0)
        for rank, process in enumerate(group.ranks()):
            process.execute = partial(self._execute, rank, sizes[rank])

    async def _execute(self, rank, size, epoch, call, request, ended_links):
        self.requests += 1
        if size is None:
            return RankOutcome(Reply(raised=RankException("ValueError: no", "")))
        if request.release:
            await self.before_release()
            del self.held[rank]
        elif size > request.max_result_bytes:
            self.held[rank] = size
        size *= size <= request.max_result_bytes
        self.returned += size
        return RankOutcome(Reply(bytes(size), held_bytes=self.held.get(rank, 0)))


@pytest.mark.parametrize("pods", [1, 33], ids=["directly", "through relays"])
@pytest.mark.parametrize("large", [0, 1], ids=["small results", "one large result"])
@on_virtual_time
async def test_only_a_rank_with_more_than_its_share_is_asked_twice(pods, large):
    group = await formed(role(replicas=pods))
    sizes = [1] * (2 * pods)
    sizes[-1] += large * (MAX_RESULT_BYTES - len(sizes))
    ranks = Results(group, sizes)
    assert [len(value) for value in (await group.call()).values] == sizes
    assert (ranks.requests, ranks.held) == (len(sizes) + large, {})


@on_virtual_time
async def test_many_ranks_with_too_much_send_none_of_it_and_keep_none():
    group = await formed(role(replicas=33))
    ranks = Results(group, [100 * MIB + (rank == 7) for rank in range(66)])
    result = await group.call()
    assert (result.kind, result.rank) == (ResultKind.RAISED, 7)
    assert "are 6600 MiB, and a call may return 128 MiB in all" in result.message
    await asyncio.sleep(1)
    assert (ranks.returned, ranks.held, group.role().epoch) == (0, {}, 1)


@on_virtual_time
async def test_a_held_result_is_dropped_when_another_rank_raises():
    group = await formed(role(replicas=1))
    ranks = Results(group, [100 * MIB, None])
    assert "rank 1 raised ValueError" in (await group.call()).message
    await asyncio.sleep(1)
    assert (ranks.returned, ranks.held, group.role().epoch) == (0, {}, 1)


@on_virtual_time
async def test_a_timeout_while_a_result_travels_keeps_the_communicator():
    group = await formed(role(replicas=1))
    ranks = Results(group, [100 * MIB, 1])
    ranks.before_release = lambda: asyncio.sleep(10)
    assert (await group.call(timeout=1)).kind is ResultKind.TIMED_OUT
    assert (await group.call()).kind is ResultKind.DONE
    assert group.role().epoch == 1


@on_virtual_time
async def test_a_rank_that_dies_with_its_result_is_named():
    group = await formed(role(replicas=1))
    ranks = Results(group, [100 * MIB, 1])

    async def die():
        group.ranks()[0].die()
        await asyncio.Future()

    ranks.before_release = die
    result = await group.call()
    assert (result.kind, result.rank) == (ResultKind.REFORMED, 0)


@on_virtual_time
async def test_a_call_fails_if_another_rank_dies_while_a_result_travels():
    group = await formed(role(replicas=1))
    ranks = Results(group, [100 * MIB, 1])

    async def lose_the_other():
        group.ranks()[1].die()
        await asyncio.Future()

    ranks.before_release = lose_the_other
    result = await group.call()
    assert (result.kind, result.rank, result.values) == (ResultKind.REFORMED, 1, ())
