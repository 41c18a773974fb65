"""A multi-role call starts on all of its roles or on none."""

import asyncio
from types import SimpleNamespace

from kubecollective_worker.contracts.calls import CallResult, ResultKind
from kubecollective_worker.sequencing.multi_role import MultiRoleCalls

CALL = SimpleNamespace(multi_role_id="sync", roles=("trainer", "rollout"))


class FakeSequencer:
    """Records the gate of the submitted call, and lets the test set its result."""

    gate = None

    def submit(self, call, listener, together):
        self.result, self.epoch_end = asyncio.Future(), asyncio.Future()
        self.gate = lambda: together.gate(self.epoch_end)
        return self.result


class FakeLinks:
    def __init__(self):
        self.unlinked = []

    async def linked(self, roles):
        pass

    def unlink(self, roles):
        self.unlinked.append(roles)


def submit_both_parts():
    links, sequencers = FakeLinks(), (FakeSequencer(), FakeSequencer())
    calls = MultiRoleCalls(links)
    return links, sequencers, [calls.submit(CALL, sequencer, None) for sequencer in sequencers]


def run(scenario):
    asyncio.run(asyncio.wait_for(scenario, 10))


def test_no_part_starts_until_all_are_at_the_front_of_their_queues():
    async def scenario():
        links, sequencers, futures = submit_both_parts()
        first = asyncio.ensure_future(sequencers[0].gate())
        for _ in range(10):  # Enough event loop iterations for every ready task to run.
            await asyncio.sleep(0)
        assert not first.done()
        await asyncio.gather(first, sequencers[1].gate())
        for sequencer in sequencers:
            sequencer.result.set_result(CallResult(ResultKind.DONE))
        assert [result.kind for result in await asyncio.gather(*futures)] == [ResultKind.DONE] * 2
        assert links.unlinked == []

    run(scenario())


def test_a_cancelled_part_interrupts_the_other_and_the_links_form_again_once():
    async def scenario():
        links, sequencers, futures = submit_both_parts()
        await asyncio.gather(*(sequencer.gate() for sequencer in sequencers))
        futures[0].cancel()
        assert (await futures[1]).kind is ResultKind.UNAVAILABLE
        assert links.unlinked == [CALL.roles]

    run(scenario())


def test_no_part_starts_if_a_role_formed_again_while_it_waited():
    async def scenario():
        _, sequencers, futures = submit_both_parts()
        sequencers[0].epoch_end.set_result(None)
        await asyncio.gather(*(sequencer.gate() for sequencer in sequencers))
        assert all(sequencer.result.done() for sequencer in sequencers)
        assert ["not run" in (await future).message for future in futures] == [True, True]

    run(scenario())


def test_a_call_that_never_started_leaves_the_links_alone():
    async def scenario():
        links, _, futures = submit_both_parts()
        futures[0].cancel()
        assert (await futures[1]).kind is ResultKind.UNAVAILABLE
        assert links.unlinked == []

    run(scenario())


def test_a_second_part_for_one_role_is_refused_and_the_other_parts_are_still_queued():
    async def scenario():
        calls, trainer, rollout = MultiRoleCalls(FakeLinks()), FakeSequencer(), FakeSequencer()
        calls.submit(CALL, trainer, None)
        assert (await calls.submit(CALL, trainer, None)).kind is ResultKind.REFUSED
        await asyncio.sleep(0)
        assert trainer.gate is None
        calls.submit(CALL, rollout, None)
        assert trainer.gate and rollout.gate

    run(scenario())
