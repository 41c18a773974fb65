"""A step that two roles take together starts on both sides or on neither."""

import asyncio
from types import SimpleNamespace

from kubecollective_worker.contracts.calls import CallResult, ResultKind
from kubecollective_worker.sequencing.multi_role import MultiRoleCalls

CALL = SimpleNamespace(step="sync", step_roles=("trainer", "rollout"))


class Queue:
    """Stands in for a role's sequencer."""

    gate = None

    def submit(self, call, listener, gate):
        self.verdict, self.ending = asyncio.Future(), asyncio.Future()
        self.gate = lambda: gate(self.ending)
        return self.verdict


class Links:
    def __init__(self):
        self.broken = []

    async def linked(self, roles):
        pass

    def unlink(self, roles):
        self.broken.append(roles)


def meet():
    links, queues = Links(), (Queue(), Queue())
    meetings = MultiRoleCalls(links)
    return links, queues, [meetings.submit(CALL, queue, None) for queue in queues]


def run(scenario):
    asyncio.run(asyncio.wait_for(scenario, 10))


def test_no_side_starts_until_it_is_the_turn_of_all():
    async def scenario():
        links, queues, answers = meet()
        first = asyncio.ensure_future(queues[0].gate())
        for _ in range(10):  # Turns of the event loop, in which all that can happen does.
            await asyncio.sleep(0)
        assert not first.done()
        await asyncio.gather(first, queues[1].gate())
        for queue in queues:
            queue.verdict.set_result(CallResult(ResultKind.DONE))
        assert [verdict.kind for verdict in await asyncio.gather(*answers)] == [ResultKind.DONE] * 2
        assert links.broken == []

    run(scenario())


def test_a_side_that_is_given_up_interrupts_the_other_and_the_links_form_again_once():
    async def scenario():
        links, queues, answers = meet()
        await asyncio.gather(*(queue.gate() for queue in queues))
        answers[0].cancel()
        assert (await answers[1]).kind is ResultKind.UNAVAILABLE
        assert links.broken == [CALL.step_roles]

    run(scenario())


def test_no_side_starts_if_a_role_formed_again_while_it_waited():
    async def scenario():
        _, queues, answers = meet()
        queues[0].ending.set_result(None)
        await asyncio.gather(*(queue.gate() for queue in queues))
        assert all(queue.verdict.done() for queue in queues)
        assert ["not run" in (await answer).message for answer in answers] == [True, True]

    run(scenario())


def test_a_step_that_never_started_leaves_the_links_alone():
    async def scenario():
        links, _, answers = meet()
        answers[0].cancel()
        assert (await answers[1]).kind is ResultKind.UNAVAILABLE
        assert links.broken == []

    run(scenario())


def test_a_second_side_for_one_role_is_refused_and_the_real_sides_still_meet():
    async def scenario():
        meetings, trainer, rollout = MultiRoleCalls(Links()), Queue(), Queue()
        meetings.submit(CALL, trainer, None)
        assert (await meetings.submit(CALL, trainer, None)).kind is ResultKind.REFUSED
        await asyncio.sleep(0)
        assert trainer.gate is None
        meetings.submit(CALL, rollout, None)
        assert trainer.gate and rollout.gate

    run(scenario())
