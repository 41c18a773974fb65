"""The operator's work queue: ordering, retries and shutdown."""

import asyncio

import pytest
from prometheus_client import REGISTRY

from kubecollective_operator.controller.election import NotLeader
from kubecollective_operator.controller.workqueue import GroupKey, WorkQueue
from kubecollective_operator.kube.api_server import ApiStatusError, ApiUnavailable

A, B = GroupKey("team", "a"), GroupKey("team", "b")


class Reconciles:
    """Four workers, whose reconciles each last until the test says how they end."""

    def __init__(self):
        self.queue = WorkQueue()
        self._begun = asyncio.Queue()
        self.running = asyncio.create_task(self.queue.run(self._reconcile, 4))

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


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (ApiStatusError(403, "forbidden"), "ApiError"),
        (ApiUnavailable("it timed out"), "Unavailable"),
        (NotLeader(), "NotLeader"),
        (KeyError("a bug"), "Unexpected"),
    ],
)
def test_a_failed_reconcile_is_counted_under_its_documented_cause(error, cause):
    def count():
        return REGISTRY.get_sample_value("kubecollective_reconcile_errors_total", {"cause": cause})

    async def scenario():
        reconciles = Reconciles()
        reconciles.queue.add(A)
        (await reconciles.next(A)).set_exception(error)
        reconciles.queue.add(A)
        await reconciles.next(A)

    before = count()
    asyncio.run(scenario())
    assert count() == before + 1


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


def test_urgent_items_go_first_and_routine_ones_are_not_starved():
    async def scenario():
        queue, order, done = WorkQueue(), [], asyncio.Event()

        async def reconcile(key):
            order.append(key.namespace)
            if len(order) == 101:
                done.set()

        for number in range(50):
            queue.add(GroupKey("routine", str(number)), urgent=False)
        queue.add(GroupKey("promoted", "it"), urgent=False)
        queue.add(GroupKey("promoted", "it"))
        for number in range(50):
            queue.add(GroupKey("urgent", str(number)))
        running = asyncio.create_task(queue.run(reconcile, 1))
        await asyncio.wait_for(done.wait(), 10)
        running.cancel()
        return order

    order = asyncio.run(scenario())
    assert order[0] == "promoted"
    assert order[:54].count("routine") == 3


def test_the_workers_end_even_if_a_failing_request_swallows_their_cancellation():
    async def scenario():
        queue, begun = WorkQueue(), asyncio.Event()

        async def reconcile(key):
            begun.set()
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                raise ApiUnavailable("it timed out") from None

        queue.add(A)
        running = asyncio.create_task(queue.run(reconcile, 1))
        await begun.wait()
        running.cancel()
        await asyncio.wait([running], timeout=10)
        assert running.cancelled()

    asyncio.run(scenario())
