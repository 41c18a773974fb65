"""Detached runs in a real coordinator, over fake ranks."""

import asyncio

from aiohttp import web

from kubecollective_worker.contracts import runs, websocket
from kubecollective_worker.contracts.calls import Call, ResultKind
from kubecollective_worker.contracts.limits import MAX_KEPT_OUTPUT_BYTES, MIB
from kubecollective_worker.coordinator import run_routes
from kubecollective_worker.sequencing.sequencer import Sequencer
from tests.unit.coordinator.fake_actors import BLOCK
from tests.unit.coordinator.scripted_group import formed
from tests.unit.coordinator.virtual_time import on_virtual_time


class Detached:
    def __init__(self, group):
        self.group = group
        self.runs = run_routes.DetachedRuns(web.Application(), group.coordinator)
        self.sequencer = Sequencer(group.coordinator.role(""))

    def start(self, builtin="run-command", **options):
        call = Call(b"", builtin=builtin, **options)
        return self.runs.start({"id": "a1", "command": "train"}, call, self.sequencer)

    @property
    def report(self):
        return self.group.coordinator.report.runs[0]


@on_virtual_time
async def test_a_group_is_not_idle_before_its_run_has_ended():
    detached = Detached(group := await formed(idle_seconds=60))
    group.inject("execute", 0, lambda _: asyncio.sleep(600))
    detached.start()
    idle = asyncio.create_task(group.coordinator.stop_when_idle(detached.sequencer.last_call))
    await asyncio.sleep(650)
    assert (detached.report.state, group.coordinator.report.idle) == ("Succeeded", False)
    await asyncio.wait_for(idle, 30)


@on_virtual_time
async def test_a_role_takes_one_run_at_a_time_and_only_a_command():
    detached = Detached(group := await formed())
    assert detached.start(builtin="").kind is ResultKind.REFUSED
    group.inject("execute", 0, BLOCK)
    assert detached.start(timeout=5).kind is ResultKind.DONE
    assert "has a detached run already, of `train`" in detached.start().message
    await asyncio.sleep(10)
    assert detached.report.state == "TimedOut"
    assert detached.start().kind is ResultKind.DONE


@on_virtual_time
async def test_a_run_fails_with_the_rank_that_is_lost():
    detached = Detached(group := await formed())
    group.inject("execute", 2, BLOCK)
    detached.start()
    await asyncio.sleep(1)
    group.ranks()[2].die()
    await group.until_formed_again()
    assert (detached.report.state, detached.report.rank) == ("Failed", 2)


@on_virtual_time
async def test_a_slow_reader_holds_up_nothing_and_is_told_what_it_missed():
    detached = Detached(group := await formed())
    group.inject("execute", 0, BLOCK)
    detached.start()
    run, received = detached.runs._of(""), []

    class SlowSocket:
        async def send_bytes(self, data):
            received.append(websocket.decode(data))
            await asyncio.sleep(1)

    run.printed(0, b"first\n")
    reading = asyncio.create_task(run_routes._send_output(SlowSocket(), run, follow=True))
    await asyncio.sleep(0.5)
    for number in range(40):
        run.printed(1, bytes([number]) * MIB)
    await run.stop()
    await reading
    first, *others = (each for each in received if each.type == websocket.OUTPUTS)
    kept = MAX_KEPT_OUTPUT_BYTES // MIB - 1
    assert (first.blobs, first.fields["gap"]) == ((b"first\n",), False)
    assert [each.blobs[0][0] for each in others] == [*range(40 - kept, 40)]
    assert [each.fields["gap"] for each in others] == [True] + [False] * (kept - 1)
    assert (received[-1].type, received[-1].fields["run"]["state"]) == (runs.RUN, "Stopped")
