"""The coordinator's hold on one worker pod: its agent, its heartbeats and its rank processes."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

from kubecollective_worker.agent.actor import HEARTBEAT_SECONDS
from kubecollective_worker.contracts.heartbeat import Heartbeat
from kubecollective_worker.contracts.protocol import DesiredPod, DesiredRole
from kubecollective_worker.coordinator.actor_runtime import (
    ActorCallError,
    ActorRuntime,
    ActorUnavailable,
    RankHandle,
    RayNode,
)
from kubecollective_worker.coordinator.diagnosis import Presence
from kubecollective_worker.coordinator.node_cache import POLL_SECONDS
from kubecollective_worker.host.critical_task import critical_task

#: Counted in beats, not by the clock, so a coordinator that was itself held up accuses nobody.
SILENT_BEATS = 8
ABANDON_SECONDS = 60.0
#: How long a rank may take to leave an epoch that is over, before its process is replaced.
LEAVE_SECONDS = 10.0
_RETRY_SECONDS = 2.0

_log = logging.getLogger(__name__)


@dataclass
class RankProcess:
    actor: RankHandle
    pid: int = 0
    #: The epoch in which it took its seat.
    since: int = 0


class ContainerActors:
    """One run of a pod's container. Its agent and processes end with it."""

    def __init__(
        self, runtime: ActorRuntime, node: RayNode, role: DesiredRole, grace_seconds: float
    ) -> None:
        self.node = node
        self.news = Heartbeat(serial=-1)
        #: None until the first heartbeat.
        self.presence: Presence | None = None
        #: By local rank.
        self.seated: dict[int, RankProcess] = {}
        self._spares: list[RankProcess] = []
        self._role = role
        self._runtime = runtime
        self.agent = runtime.start_agent(node, role.gpus_per_pod, grace_seconds)

    def learn(self, news: Heartbeat) -> None:
        """Answers can overtake each other, so only the latest is kept."""
        if news.serial >= self.news.serial:
            self.news = news

    def stock(self, count: int) -> None:
        """Have `count` spare processes, with torch imported or on the way."""
        while len(self._spares) < count:
            self._spares.append(self._new_process())

    async def fill(self, local_rank: int, epoch: int, fresh: bool) -> int:
        """Have a process in a seat that is free for `epoch`: the old one if possible. Its pid."""
        if (old := self.seated.get(local_rank)) and not fresh and await self._left(old, epoch - 1):
            return old.pid
        await self.vacate(local_rank)
        if self._spares:
            spare = self.seated[local_rank] = self._spares.pop(0)
            with contextlib.suppress(ActorCallError, asyncio.TimeoutError):
                return await self._seat(spare, epoch)
            await self.vacate(local_rank)
        new = self.seated[local_rank] = self._new_process()
        return await self._seat(new, epoch)

    async def vacate(self, local_rank: int) -> None:
        if process := self.seated.pop(local_rank, None):
            self._runtime.kill(process.actor)
            if process.pid:
                await self.agent.kill(process.pid)

    async def vacate_all(self) -> None:
        await asyncio.gather(*(self.vacate(local_rank) for local_rank in list(self.seated)))

    async def release(self, leaving: int | None = None) -> None:
        """End all the rank processes. With `leaving`, let them destroy that epoch's group first."""
        if leaving is not None:
            await asyncio.gather(*(self._left(p, leaving, 2.0) for p in self.seated.values()))
        while self._spares:
            self._runtime.kill(self._spares.pop().actor)
        await self.vacate_all()

    def discard(self) -> None:
        for process in (*self.seated.values(), *self._spares):
            self._runtime.kill(process.actor)
        self.seated, self._spares = {}, []
        self._runtime.kill(self.agent)

    def _new_process(self) -> RankProcess:
        actor = self._runtime.start_rank(self.node, replace(self._role, pods=()))
        process = RankProcess(actor)

        def started(future: asyncio.Future[int]) -> None:
            if not future.cancelled() and not future.exception():
                process.pid = future.result()

        asyncio.ensure_future(actor.start()).add_done_callback(started)
        return process

    async def _seat(self, process: RankProcess, epoch: int) -> int:
        # Importing torch may take any time. A process that has done so must answer promptly.
        process.since = epoch
        patience = LEAVE_SECONDS if process.pid else None
        process.pid = int(await asyncio.wait_for(process.actor.start(), patience))
        return process.pid

    async def _left(self, process: RankProcess, epoch: int, seconds: float = LEAVE_SECONDS) -> bool:
        if any(exit.pid == process.pid for exit in self.news.exits):
            return False
        try:
            if not process.pid:
                await self._seat(process, process.since)
            await asyncio.wait_for(process.actor.leave(epoch), seconds)
        except (ActorCallError, asyncio.TimeoutError):
            return False
        return True


class PodMonitor:
    """Follows one pod through the runs of its container, and calls `notify` at each heartbeat."""

    def __init__(
        self,
        pod: DesiredPod,
        role: DesiredRole,
        grace_seconds: float,
        runtime: ActorRuntime,
        notify: Callable[[PodMonitor], None],
    ) -> None:
        self.pod = pod
        self.container: ContainerActors | None = None
        #: Counts the changes of presence, so a pod that was away does not look as if it never was.
        self.visit = 0
        self._role, self._grace, self._runtime, self._notify = role, grace_seconds, runtime, notify
        self._missing_since: float | None = None
        self._task = critical_task(self._follow())

    @property
    def present(self) -> bool:
        return self.container is not None and self.container.presence is Presence.PRESENT

    @property
    def abandoned(self) -> bool:
        since = self._missing_since
        return since is not None and asyncio.get_running_loop().time() - since > ABANDON_SECONDS

    def close(self) -> None:
        """The operator has taken the pod out of the group. Its agent may still be draining it."""
        self._task.cancel()
        if container := self.container:
            if container.presence is Presence.PRESENT:
                container.presence = Presence.LEAVING
            asyncio.get_running_loop().call_later(self._grace + 1, container.discard)

    async def _follow(self) -> None:
        while True:
            if node := await self._runtime.node_of(self.pod.uid):
                container = self.container = ContainerActors(
                    self._runtime, node, self._role, self._grace
                )
                container.stock(self._role.ranks_per_pod)
                await self._listen(container)
                self._mark(container, Presence.LOST)
                container.discard()
                if container.news.draining or container.news.serial < 0:
                    await asyncio.sleep(_RETRY_SECONDS)  # Another agent would fare no better now.
            await asyncio.sleep(POLL_SECONDS)

    async def _listen(self, container: ContainerActors) -> None:
        """Return when the agent is dead, or the pod has a newer container."""
        beat, missed = None, 0
        while True:
            beat = beat or asyncio.ensure_future(container.agent.heartbeat(container.news.serial))
            try:
                news = await asyncio.wait_for(asyncio.shield(beat), HEARTBEAT_SECONDS * 1.1)
            except asyncio.TimeoutError:
                missed += 1
                if missed >= SILENT_BEATS and container.presence:
                    self._mark(container, Presence.SILENT)
            except ActorUnavailable:
                beat = None
                self._mark(container, Presence.LOST)
                await asyncio.sleep(POLL_SECONDS)
            except ActorCallError as error:
                _log.info("The agent of pod %s ended: %s", self.pod.name, error)
                return
            else:
                beat, missed = None, 0
                container.learn(news)
                self._mark(container, Presence.LEAVING if news.draining else Presence.PRESENT)
                continue
            if await self._runtime.node_of(self.pod.uid) != container.node:
                return

    def _mark(self, container: ContainerActors, presence: Presence) -> None:
        if container.presence not in (presence, Presence.LEAVING):
            container.presence = presence
            self.visit += 1
        if presence is Presence.PRESENT:
            self._missing_since = None
        elif self._missing_since is None:
            self._missing_since = asyncio.get_running_loop().time()
            asyncio.get_running_loop().call_later(ABANDON_SECONDS + 1, self._notify, self)
        self._notify(self)
