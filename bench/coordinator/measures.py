"""What is measured. Each function does it once, and raises if the coordinator's answer is wrong."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from bench.coordinator.group import HANG_SECONDS, Cost, Group, until
from bench.coordinator.pods import RANKS_PER_POD, log_tail
from kubecollective_worker.contracts.calls import (
    OutputChunk,
    RankException,
    RankOutcome,
    Reply,
    ResultKind,
    Tally,
)
from kubecollective_worker.contracts.heartbeat import Fault
from kubecollective_worker.contracts.limits import MAX_RESULT_BYTES, MIB
from kubecollective_worker.contracts.progress import CollectiveSeconds, RankProgress, Steps
from kubecollective_worker.contracts.websocket import STACKS_PATH
from kubecollective_worker.sequencing.output import OMISSION

#: The most that an agent or a rank hands over of one rank's output at a time.
_FLOOD = (b"x" * 127 + b"\n") * (MIB // 128)
_FLOOD_READS = 3
_KILLED = 137
_SECONDS_TO_NAME = 15


class WrongAnswer(Exception):
    """The coordinator did not do what was to be measured, so its cost means nothing."""


async def plain_call(group: Group) -> Cost:
    return await _successful_call(group, _value, lambda _: b"")


async def call_on_a_mesh(group: Group) -> Cost:
    """Each rank also uses a process group of its pod, and one across the pods."""
    return await _successful_call(group, _value, lambda _: b"", mesh=True)


async def call_with_output(group: Group) -> Cost:
    return await _successful_call(group, _value, lambda rank: b"rank %d: loss 2.3141\n" % rank)


async def largest_result(group: Group) -> Cost:
    share = MAX_RESULT_BYTES // group.size
    return await _successful_call(group, lambda rank: _value(rank).ljust(share), lambda _: b"")


async def all_raise(group: Group) -> Cost:
    return await _all_raise(group, "File train.py, line 1, in step\n" * 64, bytes(100))


async def largest_errors(group: Group) -> Cost:
    return await _all_raise(group, "x" * 64 * 1024, bytes(MIB))


async def one_raises(group: Group) -> Cost:
    """The other ranks go on until they are interrupted."""

    async def run(rank: int) -> RankOutcome:
        if rank == group.pods.straggler:
            return _outcome(group, rank, raised=RankException("ValueError: typo", log_tail(rank)))
        await group.pods.agent_of[rank].until_interrupted()
        return _outcome(group, rank)

    return await _failing_call(group, run, blamed=group.pods.straggler)


async def flood(group: Group) -> Cost:
    """Every rank prints all it can, and the client reads nothing until the call has ended."""
    pods, reads, returned = group.pods, group.pods.reads, []
    read_enough = asyncio.ensure_future(
        until(lambda: pods.reads >= reads + _FLOOD_READS * group.size)
    )

    async def run(rank: int) -> RankOutcome:
        await read_enough
        returned.append(rank)
        return replace(_outcome(group, rank, _value(rank)), printed=OutputChunk(100 * MIB, _FLOOD))

    pods.on_call, pods.on_read = run, lambda _: _FLOOD
    async with group.metered() as cost:
        answer = await group.call(stall=until(lambda: len(returned) == group.size))
    pods.on_read = lambda _: b""
    _check(answer.result.values == tuple(map(_value, pods.world)), "the values are wrong")
    told = [rank for rank in pods.world if OMISSION in answer.output.get(rank, b"")]
    _check(told == pods.world, "output was left out without a note")
    return cost


async def stacks(group: Group) -> Cost:
    async with group.metered() as cost:
        found = (await group.get(STACKS_PATH))["stacks"]
    ranks = [each["rank"] for each in found if f"train.py:{each['rank'] % 100} " in each["stack"]]
    _check(ranks == group.pods.world, "some ranks' stacks are missing or wrong")
    return cost


async def idle_second(group: Group) -> Cost:
    """One heartbeat from each pod, spread evenly over a second."""
    agents = group.pods.agents
    async with group.metered() as cost:
        for agent in agents:
            agent.publish()
            await asyncio.sleep(1 / len(agents))
        await until(group.pods.all_polled)
    return cost


async def training_second(group: Group) -> Cost:
    """As `idle_second`, while every rank trains and the others wait for one."""
    slow, agents = group.size // 3, group.pods.agents

    async def second() -> None:
        now = time.time()
        for agent in agents:
            agent.publish(progress=tuple(_progress(n, now, n == slow) for n in agent.ranks))
            await asyncio.sleep(1 / len(agents))

    for _ in range(_SECONDS_TO_NAME):
        progress = (await group.ready())["roles"][0]["progress"]
        if progress and progress["straggler"] and progress["straggler"]["rank"] == slow:
            break
        await second()
    else:
        raise WrongAnswer(f"rank {slow} was not named as the straggler")
    async with group.metered() as cost:
        await second()
        await until(group.pods.all_polled)
    return cost


def _progress(rank: int, now: float, slow: bool) -> RankProgress:
    wait = (0.1 if slow else 0.4) + rank * 7919 % 1000 / 1e5
    collectives = CollectiveSeconds(wait - 0.01, wait, wait + 0.01, 1.0, now)
    return RankProgress(
        rank, 9 << 30, Steps(0, 900, 1e9, now, 1.0, 900.0, 800, collectives, 7 << 33)
    )


async def reset(group: Group) -> Cost:
    """Every rank gets a new process, as after any failure on NCCL."""
    async with group.metered() as cost:
        await group.reset()
    return cost


async def blame_for_a_crash(group: Group) -> Cost:
    """One rank of a job is killed, and all others fail for that. Its pod is the last to tell."""
    culprit = group.pods.straggler

    def ending(rank: int) -> tuple[int, float, Fault]:
        return (_KILLED, -10.0, Fault.OWN) if rank == culprit else (1, 0.0, Fault.PEER)

    async def crash() -> None:
        last = group.pods.agent_of[culprit]
        others = [agent for agent in group.pods.agents if agent is not last]
        for agent in others:
            agent.end_ranks(ending)
        await asyncio.sleep(0.5)
        last.end_ranks(ending)

    return await _blame(group, crash, "RankDied")


async def blame_for_a_hang(group: Group) -> Cost:
    """All ranks of a job but one wait in a collective."""

    async def hang() -> None:
        for agent in group.pods.agents:
            agent.publish(stalled_seconds=HANG_SECONDS)

    return await _blame(group, hang, "Hang")


async def _successful_call(
    group: Group, value: Callable[[int], bytes], printed: Callable[[int], bytes], mesh: bool = False
) -> Cost:
    async def run(rank: int) -> RankOutcome:
        return replace(
            _outcome(group, rank, value(rank), mesh=mesh), printed=OutputChunk(0, printed(rank))
        )

    group.pods.on_call = run
    async with group.metered() as cost:
        answer = await group.call()
    world = group.pods.world
    _check(answer.result.values == tuple(map(value, world)), "the values are wrong")
    _check(all(answer.output.get(r, b"") == printed(r) for r in world), "the output is wrong")
    return cost


async def _all_raise(group: Group, traceback: str, pickled: bytes) -> Cost:
    async def run(rank: int) -> RankOutcome:
        return _outcome(group, rank, raised=RankException("ValueError: typo", traceback, pickled))

    return await _failing_call(group, run, blamed=None)


async def _failing_call(
    group: Group, run: Callable[[int], Awaitable[RankOutcome]], blamed: int | None
) -> Cost:
    """The cost includes the clean-up after the error, which the next call waits for."""
    group.pods.on_call = run
    epoch = (await group.ready())["epoch"]
    async with group.metered() as cost:
        result = (await group.call()).result
        group.pods.on_call = lambda _: asyncio.sleep(0, RankOutcome(Reply(b"next")))
        following = (await group.call(rank=0)).result
    _check(result.kind is ResultKind.RAISED and "typo" in result.message, f"it said {result.kind}")
    _check(bool(result.traceback) and blamed in (None, result.rank), "the error is another's")
    _check(following.values == (b"next",), "the next call failed")
    _check((await group.ready())["epoch"] == epoch, "the group formed again")
    return cost


async def _blame(group: Group, fault: Callable[[], Awaitable[None]], reason: str) -> Cost:
    before = (await group.ready())["last_failure"]
    async with group.metered(time_steps=True) as cost:
        await fault()
        failure = (await group.report_when(lambda r: r["last_failure"] != before))["last_failure"]
    found = (failure["reason"], failure["rank"])
    _check(found == (reason, group.pods.straggler), f"it blamed {found}")
    return cost


def _outcome(
    group: Group,
    rank: int,
    result: bytes | None = None,
    raised: RankException | None = None,
    mesh: bool = False,
) -> RankOutcome:
    """As on NCCL, after a collective in each of the rank's process groups."""
    sizes = {"0": group.size}
    if mesh:
        sizes[f"pod-{rank // RANKS_PER_POD}"] = RANKS_PER_POD
        sizes[f"across-{rank % RANKS_PER_POD}"] = group.size // RANKS_PER_POD
    tallies = {name: Tally(size, True, 7, hash(name), routes={}) for name, size in sizes.items()}
    reply = Reply(result, raised, tuple(sizes), groups_made=len(sizes))
    return RankOutcome(reply, entered=dict.fromkeys(sizes, 1), tallies=tallies)


def _value(rank: int) -> bytes:
    return b"the result of rank %d" % rank


def _check(holds: bool, otherwise: str) -> None:
    if not holds:
        raise WrongAnswer(otherwise)
