"""The coordinator's interface to its actors: that it, the real actors and the fakes agree."""

import asyncio
import inspect

import pytest

from kubecollective_worker.agent.actor import Agent
from kubecollective_worker.coordinator.actor_runtime import (
    ActorRuntime,
    AgentHandle,
    RankHandle,
    RayNode,
    RelayHandle,
)
from kubecollective_worker.coordinator.node_cache import POLL_SECONDS, NodeCache
from kubecollective_worker.coordinator.relay import Relay
from kubecollective_worker.host.critical_task import critical_task
from kubecollective_worker.rank.actor import Rank
from tests.unit.coordinator.fake_actors import FakeRank
from tests.unit.coordinator.fake_agent import FakeAgent
from tests.unit.coordinator.fake_runtime import FakeRuntime
from tests.unit.coordinator.virtual_time import on_virtual_time


def methods(*pairs):
    return [
        pytest.param(getattr(protocol, name), getattr(cls, name), id=f"{cls.__name__}.{name}")
        for protocol, cls in pairs
        for name in vars(protocol)
        if not name.startswith("_")
    ]


@pytest.mark.parametrize(
    ("declared", "real"), methods((AgentHandle, Agent), (RankHandle, Rank), (RelayHandle, Relay))
)
def test_a_handle_declares_a_method_with_the_real_actors_arguments_and_types(declared, real):
    signature = inspect.signature(real)
    awaitable = f"Awaitable[{signature.return_annotation}]"
    assert inspect.signature(declared) == signature.replace(return_annotation=awaitable)


@pytest.mark.parametrize(
    ("declared", "fake"),
    methods((AgentHandle, FakeAgent), (RankHandle, FakeRank), (ActorRuntime, FakeRuntime)),
)
def test_a_fake_takes_the_arguments_that_the_interface_declares(declared, fake):
    assert list(inspect.signature(fake).parameters) == list(inspect.signature(declared).parameters)


@pytest.mark.parametrize(("real", "fake"), [(Agent, FakeAgent), (Rank, FakeRank)])
def test_a_fake_runs_calls_concurrently_only_if_ray_does_so_for_the_real_actor(real, fake):
    assert fake.concurrent == bool(inspect.getmembers(real, inspect.iscoroutinefunction))


@on_virtual_time
async def test_many_pods_share_one_list_of_nodes_which_stays_in_use_while_ray_does_not_answer():
    old, new = RayNode("old", "host", "pod", started=1), RayNode("new", "host", "pod", started=2)
    answers = [[new, old], None, []]

    async def list_nodes():
        await asyncio.sleep(1)
        return answers.pop(0)

    cache = NodeCache(list_nodes)
    for expected in (new, new, None):
        assert set(await asyncio.gather(*(cache.of("pod") for _ in range(50)))) == {expected}
        await asyncio.sleep(2 * POLL_SECONDS)


def test_a_critical_task_that_fails_fails_a_test_on_virtual_time():
    async def divide():
        return 1 / 0

    @on_virtual_time
    async def scenario():
        await asyncio.wait([critical_task(divide())])

    with pytest.raises(AssertionError, match="a critical task failed"):
        scenario()
