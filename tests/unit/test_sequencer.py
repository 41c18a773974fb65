"""The sequencer, over ranks whose every move the test makes."""

import asyncio
import dataclasses
import functools
import random

import pytest

from kubecollective_worker.contracts import limits, websocket
from kubecollective_worker.contracts.calls import (
    Call,
    CallResult,
    OutputChunk,
    RankException,
    RankOutcome,
    Reply,
    ResultKind,
)
from kubecollective_worker.contracts.errors import RoleUnavailable
from kubecollective_worker.contracts.protocol import FailureReport
from kubecollective_worker.sequencing import policy
from kubecollective_worker.sequencing.execution import CallTimeouts
from kubecollective_worker.sequencing.interface import EpochEnd, Formation
from kubecollective_worker.sequencing.output import OMISSION, OutputMerger
from kubecollective_worker.sequencing.sequencer import Sequencer

QUICK = CallTimeouts(
    grace=0.01, peer_error=5, death=5, output_interval=0.001, silent_interval=0.004
)
CAUSE = RankException("ValueError: no", "the traceback")
ECHO = RankException(
    "RuntimeError: Connection closed by peer", "", peer_error=True, distributed=True
)
KILLED = FailureReport("RankKilled", "signal 9", rank=1, pod="pod-b", log_tail="last words")


def returned(value=b"ok", **entered):
    return RankOutcome(Reply(value, groups=("world",)), entered=entered)


def raised(error=CAUSE, **entered):
    return RankOutcome(Reply(raised=error, groups=("world",)), entered=entered)


def interrupted(**entered):
    return RankOutcome(Reply(groups=("world",)), entered=entered)


class Stage:
    """A role of scripted ranks, a sequencer over it, and a listener."""

    def __init__(self, world_size=2):
        self.formation = Formation(1, world_size, 1)
        self.ready = asyncio.Event()
        self.ready.set()
        self.unavailable = ""
        self.endings = {1: asyncio.Future()}
        self.sent = []
        self.running = {}
        self.live_output = {}
        self.output = []
        self.interrupts = 0
        self.abandoned = []
        self.sequencer = Sequencer(self, QUICK)

    def submit(self, payload=b"", **options):
        listener = type("Listener", (), {})()
        listener.started = lambda epoch: None
        listener.printed = lambda rank, data: self.output.append((rank, data))
        return self.sequencer.submit(Call(payload, **{"unwind_seconds": 0.05} | options), listener)

    async def finish(self, *outcomes):
        for rank, outcome in enumerate(outcomes):
            if outcome is not None:
                await until(lambda rank=rank: rank in self.running)
                self.running.pop(rank).set_result(outcome)

    def end(self, failure=None, state_lost=False):
        old, new = self.formation, self.formation.epoch + 1
        self.formation = Formation(new, old.world_size, new if state_lost else old.state_epoch)
        self.endings[new] = asyncio.Future()
        self.running.clear()
        self.endings[old.epoch].set_result(EpochEnd(failure, state_lost))

    async def next_call_works(self):
        count = len(self.sent)
        answer = self.submit(b"next")
        await until(lambda: len(self.sent) > count)
        await self.finish(*[returned()] * self.formation.world_size)
        assert (await answer).kind is ResultKind.DONE

    async def formed(self):
        await self.ready.wait()
        if self.unavailable:
            raise RoleUnavailable(self.unavailable)
        return self.formation

    def execute(self, epoch, rank, request):
        assert rank not in self.running, "two calls are in flight"
        self.sent.append((rank, request))
        self.running[rank] = asyncio.Future()
        return self.running[rank]

    async def printed(self, epoch, offsets):
        return {rank: OutputChunk(0, self.live_output.get(rank, b"")) for rank in offsets}

    def ended(self, epoch):
        return asyncio.shield(self.endings[epoch])

    def interrupt(self, epoch):
        self.interrupts += 1

    def abandon(self, epoch):
        self.abandoned.append(epoch)
        self.end()


async def until(condition):
    deadline = asyncio.get_running_loop().time() + 10
    while not condition():
        assert asyncio.get_running_loop().time() < deadline
        await asyncio.sleep(0)


def in_event_loop(test):
    return functools.wraps(test)(lambda **kw: asyncio.run(asyncio.wait_for(test(**kw), 20)))


@in_event_loop
async def test_every_rank_sees_one_order_whatever_order_they_answer_in():
    stage, rng = Stage(world_size=5), random.Random(7)
    answers = [stage.submit(b"%d" % number) for number in range(50)]
    for number in range(50):
        await until(lambda: len(stage.running) == 5)
        for rank in rng.sample(range(5), 5):
            await stage.finish(*[None] * rank, returned(b"%d.%d" % (number, rank)))
            await asyncio.sleep(0)
    for number, verdict in enumerate(await asyncio.gather(*answers)):
        assert verdict.values == tuple(b"%d.%d" % (number, rank) for rank in range(5))
    assert [int(request.payload) for _, request in stage.sent] == sorted([*range(50)] * 5)


@in_event_loop
async def test_the_caller_hears_of_an_error_while_another_rank_is_still_blocked():
    stage = Stage()
    answer = stage.submit(unwind_seconds=10)
    await stage.finish(None, raised())
    verdict = await answer
    assert (verdict.kind, verdict.rank, verdict.traceback) == (
        ResultKind.RAISED,
        1,
        "the traceback",
    )
    assert stage.abandoned == []


@in_event_loop
async def test_a_rank_that_stays_blocked_costs_the_communicator_before_the_next_call():
    stage = Stage()
    stage.submit()
    await stage.finish(None, raised())
    await stage.next_call_works()
    assert (stage.interrupts, stage.abandoned) == (1, [1])


@pytest.mark.parametrize(("entered", "abandoned"), [(3, []), (4, [1])])
@in_event_loop
async def test_an_interrupted_rank_keeps_the_communicator_only_if_in_step(entered, abandoned):
    stage = Stage()
    stage.submit(unwind_seconds=10)
    await stage.finish(raised(world=3))
    await until(lambda: stage.interrupts)
    await stage.finish(None, interrupted(world=entered))
    await stage.next_call_works()
    assert stage.abandoned == abandoned


def member(groups, made=3, **entered):
    return RankOutcome(Reply(b"", groups=groups, groups_made=made), entered=entered)


@pytest.mark.parametrize(
    ("outcomes", "called", "expected"),
    [
        pytest.param([raised(), returned()], 2, True, id="no collectives"),
        pytest.param([raised(), returned(world=1)], 2, False, id="one rank is ahead"),
        pytest.param([raised(ECHO, world=1), returned(world=1)], 2, False, id="torch raised"),
        pytest.param([raised()], 2, False, id="one rank is missing"),
        pytest.param([raised()], 1, True, id="a call to one rank"),
        pytest.param([raised(world=1)], 1, False, id="one rank alone entered"),
        pytest.param([member(("a",), a=2), member(("b",), b=5)], 2, True, id="own subgroups"),
        pytest.param([member(("a",), a=2), member(("a",))], 2, False, id="a shared subgroup"),
        pytest.param([member(("a",), a=2), RankOutcome(None)], 2, False, id="membership unknown"),
        pytest.param([member((), a=2), member(())], 2, False, id="a destroyed subgroup"),
        pytest.param([member((), made=3), member((), made=4)], 2, False, id="new_group on one"),
    ],
)
def test_ranks_are_in_step_only_when_that_is_certain(outcomes, called, expected):
    assert policy.in_step(dict(enumerate(outcomes)), called, 2) is expected


@in_event_loop
async def test_the_cause_is_blamed_though_its_echo_came_first():
    stage = Stage()
    answer = stage.submit()
    await stage.finish(raised(ECHO), raised(CAUSE))
    assert (await answer).message == "rank 1 raised ValueError: no"


@pytest.mark.parametrize(
    ("failure", "state_lost", "kind"),
    [
        (KILLED, True, ResultKind.REFORMED),
        (KILLED, False, ResultKind.RAISED),
        (None, False, ResultKind.UNAVAILABLE),
    ],
)
@in_event_loop
async def test_a_dead_rank_is_explained_by_the_role_and_nothing_is_run_twice(
    failure, state_lost, kind
):
    stage = Stage()
    answer = stage.submit(b"once")
    await stage.finish(raised(ECHO))
    stage.running.pop(1).set_exception(ConnectionError())
    await asyncio.wait([answer], timeout=QUICK.grace * 5)
    assert not answer.done()
    stage.end(failure, state_lost)
    assert ((await answer).kind, answer.result().rank) == (kind, failure and 1)
    await stage.next_call_works()
    assert [request.payload for _, request in stage.sent] == [b"once", b"once", b"next", b"next"]
    assert stage.abandoned == []


@in_event_loop
async def test_a_call_that_expects_lost_state_is_not_run():
    stage = Stage()
    stage.end(KILLED, state_lost=True)
    assert (await stage.submit(seen_epoch=1)).kind is ResultKind.REFORMED
    assert stage.sent == []


@in_event_loop
async def test_a_timeout_names_the_late_ranks_and_interrupts_them():
    stage = Stage(world_size=4)
    answer = stage.submit(timeout=0.3)
    await stage.finish(returned())
    assert await answer == CallResult(ResultKind.TIMED_OUT, "ranks 1-3 had not finished")
    await until(lambda: stage.interrupts)


@in_event_loop
async def test_calls_that_time_out_or_are_cancelled_in_the_queue_never_run():
    stage = Stage()
    stage.ready.clear()
    stage.submit(b"cancelled").cancel()
    assert "not ready" in (await stage.submit(b"late", timeout=0.01)).message
    stage.ready.set()
    await stage.next_call_works()
    assert {request.payload for _, request in stage.sent} == {b"next"}


@in_event_loop
async def test_a_full_queue_refuses_at_once_and_an_unavailable_role_empties_it():
    stage = Stage()
    stage.ready.clear()
    answers = [stage.submit() for _ in range(limits.MAX_QUEUED_CALLS)]
    assert "the queue is full" in stage.submit().result().message
    stage.unavailable = "the group has failed"
    stage.ready.set()
    assert set(await asyncio.gather(*answers)) == {
        CallResult(ResultKind.UNAVAILABLE, stage.unavailable)
    }


@in_event_loop
async def test_the_queue_is_bounded_in_bytes_too():
    stage, payload = Stage(), bytes(limits.MAX_ARGUMENT_BYTES)
    stage.ready.clear()
    answers = [stage.submit(payload) for _ in range(9)]
    assert [answer.done() for answer in answers] == [False] * 8 + [True]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"python": "2.7"}, "the client runs Python 2.7 and the group runs Python 3."),
        ({"rank": 2}, "there is no rank 2: the ranks are 0 to 1"),
        ({"rank": -1}, "there is no rank -1"),
    ],
)
@in_event_loop
async def test_a_call_that_cannot_work_reaches_no_rank(options, words):
    stage = Stage()
    verdict = await stage.submit(**options)
    assert (verdict.kind, stage.sent) == (ResultKind.REFUSED, [])
    assert words in verdict.message


@in_event_loop
async def test_a_collective_that_one_rank_queued_alone_is_an_error():
    stage = Stage()
    answer = stage.submit(rank=1)
    await stage.finish(None, returned(world=1))
    assert "rank 1 began a collective in a call to it alone" in (await answer).message
    await stage.next_call_works()
    assert stage.abandoned == [1]


@in_event_loop
async def test_code_is_left_out_only_when_all_ranks_surely_hold_it():
    stage, code = Stage(world_size=1), {"digest": b"zip"}
    for outcome in (returned(), returned(), raised(), returned()):
        answer = stage.submit(code=code)
        await stage.finish(outcome)
        await answer
    stage.end()
    stage.submit(code=code)
    await stage.finish(returned())
    assert [bool(request.code) for _, request in stage.sent] == [True, False, False, True, True]


@in_event_loop
async def test_output_arrives_while_the_call_runs_and_is_not_repeated():
    stage = Stage(world_size=1)
    answer = stage.submit()
    stage.live_output[0] = b"one\n"
    await until(lambda: stage.output)
    await stage.finish(RankOutcome(Reply(b""), OutputChunk(0, b"one\ntwo\n")))
    await answer
    assert stage.output == [(0, b"one\n"), (0, b"two\n")]


def test_a_gap_in_the_output_is_marked():
    pieces = []
    transcript = OutputMerger(lambda rank, data: pieces.append(data))
    for piece in (
        OutputChunk(),
        OutputChunk(0, b"abc"),
        OutputChunk(1, b"b"),
        OutputChunk(20, b"z"),
    ):
        transcript.add(0, piece)
    assert pieces == [b"abc", OMISSION, b"z"]


def test_a_call_crosses_the_wire_without_the_code_that_the_other_end_holds():
    call = Call(b"\0payload", {"old": b"OLD ZIP", "new": b"zip"}, rank=0, timeout=2.5, seen_epoch=3)
    data = websocket.encode_call(call, held={"old"})
    assert b"OLD ZIP" not in data
    assert websocket.decode_call(websocket.decode(data), {"old": b"OLD ZIP", "stale": b""}) == call
    with pytest.raises(ValueError, match="describes"):
        websocket.decode(data[:-1])


def queued(outcome):
    """The function has ended, and its collectives are still on the GPU."""
    return dataclasses.replace(outcome, gpu_busy=True, unfinished=frozenset(outcome.entered))


@in_event_loop
async def test_a_result_is_given_only_after_the_gpu_work_of_every_rank_has_ended():
    stage = Stage()
    answer = stage.submit(b"work")
    await stage.finish(queued(returned(b"", world=1)), returned(b"second", world=1))
    await until(lambda: len(stage.sent) == 3)
    rank, request = stage.sent[-1]
    assert (rank, request.resume, request.payload, answer.done()) == (0, True, b"", False)
    await stage.finish(returned(b"first", world=1))
    assert (await answer).values == (b"first", b"second")


@in_event_loop
async def test_a_collective_that_fails_after_its_function_has_returned_fails_the_call():
    stage = Stage()
    answer = stage.submit()
    await stage.finish(queued(returned(b"", world=1)), returned(world=1))
    await stage.finish(
        raised(RankException("DistBackendError: timed out", "", distributed=True), world=1)
    )
    assert (await answer).kind is ResultKind.RAISED
    await stage.next_call_works()
    assert stage.abandoned == [1]


@in_event_loop
async def test_nobody_waits_for_gpu_work_that_has_no_peer():
    stage = Stage()
    answer = stage.submit()
    await stage.finish(queued(returned(b"", world=1)), returned())
    assert "rank 1 returned without a collective" in (await answer).message
    await until(lambda: stage.abandoned)
    assert len(stage.sent) == 2


@pytest.mark.parametrize(("ends", "abandoned"), [(True, []), (False, [1])])
@in_event_loop
async def test_after_an_error_the_communicator_is_kept_only_if_the_gpu_work_ends(ends, abandoned):
    stage = Stage()
    stage.sequencer = Sequencer(stage, dataclasses.replace(QUICK, drain=5 if ends else 0.01))
    answer = stage.submit()
    await stage.finish(queued(raised(world=1)), raised(world=1))
    assert (await answer).kind is ResultKind.RAISED
    await until(lambda: len(stage.sent) == 3)
    if ends:
        await stage.finish(raised(world=1))
    await stage.next_call_works()
    assert stage.abandoned == abandoned
