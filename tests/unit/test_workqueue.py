import asyncio

from kubecollective_operator.workqueue import Key, WorkQueue

A, B = Key("team", "a"), Key("team", "b")


class Reconciles:
    """Four workers, whose reconciles each last until the test says how they end."""

    def __init__(self):
        self.queue = WorkQueue()
        self._begun = asyncio.Queue()
        self._workers = [asyncio.create_task(self.queue.work(self._reconcile)) for _ in range(4)]

    async def next(self, key):
        begun, outcome = await asyncio.wait_for(self._begun.get(), 10)
        assert begun == key
        return outcome

    async def _reconcile(self, key):
        outcome = asyncio.get_running_loop().create_future()
        self._begun.put_nowait((key, outcome))
        return await outcome


def test_events_during_a_reconcile_cause_one_more_after_it_and_hold_up_no_other_group():
    async def scenario():
        reconciles = Reconciles()
        for _ in range(100):
            reconciles.queue.add(A)
        first = await reconciles.next(A)
        for key in [A] * 100 + [B]:
            reconciles.queue.add(key)
        other = await reconciles.next(B)
        first.set_result(None)
        (await reconciles.next(A)).set_result(None)
        other.set_result(0.05)
        await reconciles.next(B)

    asyncio.run(scenario())


def test_a_reconcile_that_raises_is_logged_and_tried_again(caplog):
    async def scenario():
        reconciles = Reconciles()
        reconciles.queue.add(A)
        (await reconciles.next(A)).set_exception(RuntimeError("the API server is away"))
        await reconciles.next(A)

    asyncio.run(scenario())
    assert "the API server is away" in caplog.text


def test_an_event_does_not_wait_for_the_time_that_the_last_plan_asked_for():
    async def scenario():
        reconciles = Reconciles()
        reconciles.queue.add(A)
        (await reconciles.next(A)).set_result(3600)
        reconciles.queue.add(B)
        await reconciles.next(B)
        reconciles.queue.add(A)
        await reconciles.next(A)

    asyncio.run(scenario())
