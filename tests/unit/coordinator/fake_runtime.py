"""An `ActorRuntime` without Ray: pods whose containers can fail, and actors in this event loop."""

import asyncio
import itertools
import pickle
from dataclasses import dataclass

from kubecollective_worker.coordinator.actor_runtime import (
    ActorDead,
    ActorRaised,
    ActorUnavailable,
    RayNode,
)
from kubecollective_worker.coordinator.node_cache import NodeCache
from tests.unit.coordinator.fake_actors import FakeRank, FakeRelay
from tests.unit.coordinator.fake_agent import FakeAgent
from tests.unit.coordinator.fake_index import FakeIndex
from tests.unit.coordinator.virtual_time import now

LATENCY_SECONDS = 0.001
#: How long Ray goes on listing the node of a container that has ended.
NODE_TIMEOUT_SECONDS = 15


@dataclass(frozen=True)
class SentCall:
    time: float
    actor: object
    method: str
    args: tuple


@dataclass(frozen=True)
class SharedValue:
    pickled: bytes


class FakeContainer:
    """One run of a pod's container."""

    def __init__(self, runtime, node):
        self.runtime, self.node = runtime, node
        self.handles = []
        self.reachable, self.draining = True, False
        self.running, self.listed = True, True

    @property
    def live_actors(self):
        return [handle.actor for handle in self.handles if handle.actor.alive]

    def set_reachable(self, reachable):
        """Cut or mend its network. Calls and their answers wait meanwhile."""
        self.reachable = reachable
        self.runtime.notify()

    def drain(self):
        """Kubernetes asks the pod to stop."""
        self.draining = True
        for actor in self.live_actors:
            if isinstance(actor, FakeAgent):
                actor.terminate_job(save=True)
        self.runtime.notify()

    def crash(self):
        self.running = False
        for actor in self.live_actors:
            actor.die()
        asyncio.get_running_loop().call_later(NODE_TIMEOUT_SECONDS, setattr, self, "listed", False)


class FakeHandle:
    """Sends calls as Ray does: at once, in order, and with a copy of their arguments."""

    def __init__(self, container, actor):
        self.actor, self._container, self._runtime = actor, container, container.runtime
        self._queue = asyncio.Queue()
        self._tasks = [asyncio.create_task(self._deliver())]
        actor.alive = container.running
        container.handles.append(self)

    def __getattr__(self, method):
        def send(*args):
            self._runtime.calls.append(SentCall(now(), self.actor, method, args))
            pickles = [a.pickled if isinstance(a, SharedValue) else pickle.dumps(a) for a in args]
            outcome = asyncio.get_running_loop().create_future()
            self._queue.put_nowait((method, [pickle.loads(each) for each in pickles], outcome))
            return _FakeCall(outcome)

        return send

    async def _deliver(self):
        while True:
            call = await self._queue.get()
            await self._travel()
            self._tasks.append(asyncio.create_task(self._run(*call)))
            if not self.actor.concurrent:
                await self._tasks.pop()

    async def _run(self, method, args, outcome):
        answer = None
        if self.actor.frozen:
            await asyncio.wait([self.actor.death])
        if self.actor.alive:
            work = asyncio.create_task(getattr(self.actor, method)(*args))
            await asyncio.wait([work, self.actor.death], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                work.cancel()
            elif isinstance(error := work.exception(), AssertionError):
                asyncio.get_running_loop().call_exception_handler({"exception": error})
            else:
                answer = ActorRaised(repr(error), error) if error else work.result()
        await self._travel()
        outcome.set_result(answer if self.actor.alive else self._death_error())

    async def _travel(self):
        await asyncio.sleep(LATENCY_SECONDS)
        await self._runtime.until(lambda: self._container.reachable)

    def _death_error(self):
        if self._container.listed and not self._container.running:
            return ActorUnavailable("the connection broke", ConnectionError())
        return ActorDead("the actor died", ProcessLookupError())


class _FakeCall:
    def __init__(self, outcome):
        self._outcome = outcome

    def __await__(self):
        answer = yield from asyncio.shield(self._outcome).__await__()
        if isinstance(answer, Exception):
            raise answer
        return answer


class FakeRuntime:
    def __init__(self):
        #: Every container, every call, every rank's or job's process, and every shared value.
        self.containers, self.calls, self.processes, self.shared = [], [], [], []
        #: The faults that wait for a call. See `ScriptedGroup.inject`.
        self.faults = []
        #: The ranks that have entered each collective.
        self.collectives = {}
        self.index = FakeIndex()
        self.bus_bandwidth, self.slow_node, self.transports = 10**9, None, set()
        #: Gives out pids, ports and node ids.
        self.numbers = itertools.count(1000)
        self._nodes = NodeCache(self._list_nodes)
        self._waiters, self._kills = [], []

    def start_container(self, pod_uid):
        number = next(self.numbers)
        node = RayNode(f"ray-node-{number}", f"{pod_uid}.pods", pod_uid, started=number)
        self.containers.append(FakeContainer(self, node))

    def notify(self):
        """Something has changed that a caller of `until` may wait for."""
        self._waiters = [(holds, done) for holds, done in self._waiters if not done.done()]
        for holds, done in self._waiters:
            if holds():
                done.set_result(None)

    async def until(self, holds, seconds=None):
        """Whether the condition came to hold in time."""
        if not holds():
            done = asyncio.get_running_loop().create_future()
            self._waiters.append((holds, done))
            await asyncio.wait([done], timeout=seconds)
            return not done.cancel()
        return True

    async def node_of(self, pod_uid):
        return await self._nodes.of(pod_uid)

    def start_agent(self, node, gpus, grace):
        container = self._container_of(node)
        return FakeHandle(container, FakeAgent(container, gpus, grace))

    def start_rank(self, node, role):
        container = self._container_of(node)
        return FakeHandle(container, FakeRank(container, role))

    def start_relay(self, node, pods, batch_bytes):
        container = self._container_of(node)
        return FakeHandle(container, FakeRelay(container, pods, batch_bytes))

    def kill(self, actor):
        """As with Ray, the order reaches only a pod that can be reached."""

        async def once_reachable():
            await self.until(lambda: process.container.reachable)
            process.die()

        process = actor.actor
        if not process.container.reachable:
            self._kills.append(asyncio.create_task(once_reachable()))
        elif not process.frozen:
            process.die()

    def share(self, value):
        self.shared.append(value)
        return SharedValue(pickle.dumps(value))

    def _container_of(self, node):
        return next(container for container in self.containers if container.node == node)

    async def _list_nodes(self):
        return [container.node for container in reversed(self.containers) if container.listed]
