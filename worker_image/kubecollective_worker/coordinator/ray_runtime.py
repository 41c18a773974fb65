"""Implements `ActorRuntime` with Ray."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Generator, Sequence
from typing import Any, cast

import ray
from ray.exceptions import ActorUnavailableError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kubecollective_worker.agent.actor import Agent, GracePeriods
from kubecollective_worker.contracts.protocol import POD_STARTED_LABEL, POD_UID_LABEL, DesiredRole
from kubecollective_worker.coordinator.actor_runtime import (
    ActorDead,
    ActorRaised,
    ActorUnavailable,
    AgentHandle,
    PodActors,
    RankHandle,
    RayNode,
    RelayHandle,
)
from kubecollective_worker.coordinator.node_cache import NodeCache
from kubecollective_worker.coordinator.relay import Relay
from kubecollective_worker.rank.actor import Rank

_Agent, _Rank, _Relay = ray.remote(Agent), ray.remote(Rank), ray.remote(Relay)


class RayRuntime:
    def __init__(self) -> None:
        #: Set once `ray.init` has returned. Until then no node is found, so no actor is started.
        self.connected = asyncio.Event()
        self._nodes = NodeCache(_live_nodes)

    async def node_of(self, pod_uid: str) -> RayNode | None:
        await self.connected.wait()
        return await self._nodes.of(pod_uid)

    def start_agent(self, node: RayNode, gpus: int, grace: GracePeriods) -> AgentHandle:
        actor = _Agent.options(num_gpus=gpus, **_placed_on(node)).remote(grace)
        return _RayHandle(actor)

    def start_rank(self, node: RayNode, role: DesiredRole) -> RankHandle:
        return _RayHandle(_Rank.options(**_placed_on(node)).remote(role))

    def start_relay(
        self, node: RayNode, pods: Sequence[PodActors], batch_bytes: int
    ) -> RelayHandle:
        return _RayHandle(_Relay.options(**_placed_on(node)).remote(pods, batch_bytes))

    def kill(self, actor: AgentHandle | RankHandle | RelayHandle) -> None:
        ray.kill(cast(_RayHandle, actor).ray_actor)

    def share(self, value: object) -> object:
        return ray.put(value)


class _RayHandle:
    """Turns `handle.method(...)` into Ray's `actor.method.remote(...)`."""

    def __init__(self, ray_actor: Any) -> None:
        self.ray_actor = ray_actor

    def __reduce__(self) -> tuple[Any, ...]:
        return _RayHandle, (self.ray_actor,)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self.ray_actor, name)
        return lambda *args, **kwargs: _RayCall(method.remote(*args, **kwargs))


class _RayCall:
    """A call that has been sent. Unlike a coroutine or a future, it need never be awaited."""

    def __init__(self, reference: Any) -> None:
        self._reference = reference

    def __await__(self) -> Generator[Any, None, Any]:
        try:
            return (yield from self._reference.__await__())
        except RayTaskError as error:
            raise ActorRaised(str(error), error.cause) from error
        except ActorUnavailableError as error:
            raise ActorUnavailable(str(error), error) from error
        except RayError as error:
            raise ActorDead(str(error), error) from error


def _placed_on(node: RayNode) -> dict[str, object]:
    strategy = NodeAffinitySchedulingStrategy(node.id, soft=False)
    # With task events, every call and every heartbeat would be reported to the head.
    return {"num_cpus": 0, "scheduling_strategy": strategy, "enable_task_events": False}


async def _live_nodes() -> list[RayNode] | None:
    try:
        nodes = await asyncio.to_thread(ray.nodes)
    except RayError:
        return None
    return [
        RayNode(
            id=node["NodeID"],
            host=node["NodeManagerAddress"],
            pod_uid=node["Labels"][POD_UID_LABEL],
            started=int(node["Labels"][POD_STARTED_LABEL]),
        )
        for node in nodes
        if node["Alive"] and POD_UID_LABEL in node["Labels"]
    ]
