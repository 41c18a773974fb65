"""Tracks the health of one worker pod, by its agent's heartbeats."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from kubecollective_worker.agent.actor import HEARTBEAT_SECONDS, GracePeriods
from kubecollective_worker.contracts import lease
from kubecollective_worker.contracts.heartbeat import Heartbeat
from kubecollective_worker.contracts.protocol import DesiredPod, DesiredRole
from kubecollective_worker.coordinator.actor_runtime import (
    ActorCallError,
    ActorDead,
    ActorRaised,
    ActorRuntime,
    ActorUnavailable,
)
from kubecollective_worker.coordinator.container_actors import ContainerActors
from kubecollective_worker.coordinator.diagnosis import PodHealth
from kubecollective_worker.coordinator.fence import Fence
from kubecollective_worker.coordinator.node_cache import POLL_SECONDS
from kubecollective_worker.host.critical_task import critical_task

#: A pod that misses this many is unreachable. They are counted, not timed, so that a coordinator
#: that was itself held up blames no pod.
MISSED_HEARTBEATS = 8
ABANDON_SECONDS = 60.0
#: Ray takes a second or two to report a closed connection, and far longer for a silent one.
_SILENT_HEARTBEATS = 4
_MISSED_SECONDS = HEARTBEAT_SECONDS * 1.1
_RETRY_SECONDS = 2.0

_log = logging.getLogger(__name__)


class PodMonitor:
    """Starts an agent in each run of a pod's container, and calls `notify` at each heartbeat."""

    def __init__(
        self,
        pod: DesiredPod,
        role: DesiredRole,
        grace: GracePeriods,
        runtime: ActorRuntime,
        notify: Callable[[PodMonitor], None],
        fence: Fence,
        after: asyncio.Future[None] | None = None,
    ) -> None:
        """It starts no agent before `after` is done."""
        self.pod, self.fence = pod, fence
        self.container: ContainerActors | None = None
        #: Part of the membership, so that a pod that was away and is back still changes it.
        self.health_changes = 0
        self._role, self._grace, self._runtime, self._notify = role, grace, runtime, notify
        #: Whether its agent answers, as it still does while the pod is draining.
        self.answers = False
        self._silent_since: float | None = None
        self._draining_since: float | None = None
        #: The heartbeats that it has missed in a row.
        self._missed = 0
        self._draining: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._task = critical_task(self._monitor_containers(after))

    @property
    def healthy(self) -> bool:
        return self.container is not None and self.container.health is PodHealth.HEALTHY

    @property
    def is_silent(self) -> bool:
        """Whether it has missed several heartbeats, though perhaps too few to be unreachable."""
        return self._missed >= min(_SILENT_HEARTBEATS, self._may_miss() - 1)

    @property
    def abandoned(self) -> bool:
        """Whether the pod has been unhealthy for so long that the operator should replace it.

        A draining pod that answers has its time to save first.
        """
        silent, draining = self._silent_since, self._draining_since
        if silent is None and draining is None:
            return False
        long_ago = asyncio.get_running_loop().time() - ABANDON_SECONDS
        overdue = draining is not None and draining + self._grace.to_save < long_ago
        return overdue or (silent is not None and silent < long_ago)

    def configure(self, pod: DesiredPod, role: DesiredRole, grace: GracePeriods) -> None:
        self.pod, self._role = pod, role
        if grace != self._grace:
            self._grace = grace
            if self.container:
                self.container.agent.set_grace(grace)

    def close(self) -> asyncio.Future[None]:
        """Let go of a pod that has left the group. The result is done once no rank runs in it."""
        if self.healthy and self.container:
            self.container.health = PodHealth.DRAINING
        stopped = critical_task(self.stop_ranks(save=True))
        self._closing = critical_task(self._release(stopped))
        return stopped

    async def stop_ranks(self, save: bool) -> None:
        """Stop the ranks that the pod has had so far, and wait until that is known to be done.

        A warm role's have no lease, and are not waited for, unless the role outlives its pods.
        A pod that answers has then also handed its snapshots over.
        """

        async def ask_agent(epoch: int) -> bool:
            if not self.container:
                return False
            try:
                await self.container.agent.stop_ranks(epoch, save)
            except ActorRaised:
                # A process that is stuck in the kernel after SIGKILL runs none of its code again.
                return self._role.outlives_pods
            except ActorCallError:
                return False
            return True

        if self._role.command or self._role.outlives_pods:
            await self.fence.wait(ask_agent)
        if self._role.snapshot_memory and self.container and self.answers:
            await self.while_it_answers(self.container.agent.hand_over_snapshots())

    async def while_it_answers(self, call: Awaitable[None]) -> None:
        """Wait for a call to its agent, unless that fails or the pod falls silent."""

        async def wait() -> None:
            with contextlib.suppress(ActorCallError):  # The heartbeats show that.
                await call

        waiting = asyncio.ensure_future(wait())
        try:
            while self.answers and not (self.is_silent or waiting.done()):
                await asyncio.wait([waiting], timeout=POLL_SECONDS)
        finally:
            waiting.cancel()

    async def _release(self, stopped: asyncio.Future[None]) -> None:
        await stopped
        self._task.cancel()
        if container := self.container:
            with contextlib.suppress(ActorCallError, asyncio.TimeoutError):
                await asyncio.wait_for(container.agent.flush_log(), self._grace.after_failure)
            container.kill_all()

    async def _monitor_containers(self, after: asyncio.Future[None] | None) -> None:
        if after:
            await asyncio.shield(after)
        while True:
            if node := await self._runtime.node_of(self.pod.uid):
                container = self.container = ContainerActors(
                    self._runtime, node, self._role, self._grace
                )
                if not self._closing:
                    container.start_standbys(self._role.ranks_per_pod)
                self._set_health(container, await self._monitor_heartbeats(container))
                container.kill_all()
                if container.heartbeat.draining or container.heartbeat.serial < 0:
                    await asyncio.sleep(_RETRY_SECONDS)  # Another agent would fare no better now.
            await asyncio.sleep(POLL_SECONDS)

    async def _monitor_heartbeats(self, container: ContainerActors) -> PodHealth:
        """Return what was lost, once the agent is dead or the pod has a newer container."""
        self._missed, granted, at_once = 0, None, False
        pending: asyncio.Future[Heartbeat] | None = None
        try:
            while True:
                after = -1 if at_once else container.heartbeat.serial
                pending = pending or asyncio.ensure_future(
                    container.agent.heartbeat(after, granted)
                )
                try:
                    heartbeat = await asyncio.wait_for(asyncio.shield(pending), _MISSED_SECONDS)
                except asyncio.TimeoutError:
                    self._missed += 1
                    if self._missed >= self._may_miss() and container.health:
                        self._set_health(container, PodHealth.UNREACHABLE)
                except ActorCallError as error:
                    # A network that fails is silent. If the connection closes with no silence
                    # before, the pod's kernel closed it: the agent is dead, and so is its job.
                    # A firewall can close it too, so that is no proof where a spare starts at once.
                    closed = container.heartbeat.serial >= 0 and not self.is_silent
                    if closed and not self._role.outlives_pods:
                        self.fence.agent_died()
                    if not isinstance(error, ActorUnavailable):
                        _log.info("The agent of pod %s ended: %s", self.pod.name, error)
                        alone = closed and isinstance(error, ActorDead)
                        alone = alone and container.health is PodHealth.HEALTHY
                        return PodHealth.AGENT_LOST if alone else PodHealth.LOST
                    pending = None
                    self._set_health(container, PodHealth.LOST)
                    await asyncio.sleep(POLL_SECONDS)
                else:
                    # After a silence the answer may be old, and its lease too short to start on.
                    pending, at_once, self._missed = None, self.is_silent, 0
                    granted = self.fence.grant(heartbeat, lease.terms(self._role))
                    container.record(heartbeat)
                    if not at_once:
                        health = PodHealth.DRAINING if heartbeat.draining else PodHealth.HEALTHY
                        self._set_health(container, health)
                    continue
                if await self._runtime.node_of(self.pod.uid) != container.node:
                    return PodHealth.LOST
        finally:
            if pending:
                pending.cancel()  # Or asyncio logs its error, when the agent ends, as unhandled.

    def _may_miss(self) -> int:
        if self._role.outlives_pods:
            return int(lease.terms(self._role).stop_at / _MISSED_SECONDS)
        return MISSED_HEARTBEATS

    def _set_health(self, container: ContainerActors, health: PodHealth) -> None:
        loop = asyncio.get_running_loop()
        answers = health in (PodHealth.HEALTHY, PodHealth.DRAINING)
        if container.health not in (health, PodHealth.DRAINING):
            container.health = health
            self.health_changes += 1
        elif answers != self.answers:
            self.health_changes += 1
        self.answers = answers
        if health is PodHealth.HEALTHY:
            self._draining_since = None
        elif health is PodHealth.DRAINING and self._draining_since is None:
            self._draining_since = loop.time()
            if self._role.outlives_pods:  # Its agent confirms the stop only while it is there.
                self._draining = critical_task(self.stop_ranks(save=True))
        if answers:
            self._silent_since = None
        elif self._silent_since is None:
            self._silent_since = loop.time()
            loop.call_later(ABANDON_SECONDS + 1, self._notify, self)
        self._notify(self)
