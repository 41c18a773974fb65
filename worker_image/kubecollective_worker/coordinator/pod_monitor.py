"""Tracks the health of one worker pod, by its agent's heartbeats."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable

from kubecollective_worker.agent.actor import HEARTBEAT_SECONDS
from kubecollective_worker.contracts.heartbeat import Heartbeat
from kubecollective_worker.contracts.protocol import DesiredPod, DesiredRole
from kubecollective_worker.coordinator.actor_runtime import (
    ActorCallError,
    ActorRuntime,
    ActorUnavailable,
)
from kubecollective_worker.coordinator.container_actors import ContainerActors
from kubecollective_worker.coordinator.diagnosis import PodHealth
from kubecollective_worker.coordinator.node_cache import POLL_SECONDS
from kubecollective_worker.host.critical_task import critical_task

#: A pod that misses this many is unreachable. They are counted, not timed, so that a coordinator
#: that was itself held up blames no pod.
MISSED_HEARTBEATS = 8
ABANDON_SECONDS = 60.0
_MISSED_SECONDS = HEARTBEAT_SECONDS * 1.1
_RETRY_SECONDS = 2.0

_log = logging.getLogger(__name__)


class PodMonitor:
    """Starts an agent in each run of a pod's container, and calls `notify` at each heartbeat."""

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
        #: Part of the membership, so that a pod that was away and is back still changes it.
        self.health_changes = 0
        self._role, self._grace, self._runtime, self._notify = role, grace_seconds, runtime, notify
        self._unhealthy_since: float | None = None
        self._task = critical_task(self._monitor_containers())

    @property
    def healthy(self) -> bool:
        return self.container is not None and self.container.health is PodHealth.HEALTHY

    @property
    def abandoned(self) -> bool:
        """Whether the pod has been unhealthy for so long that the operator should replace it."""
        since = self._unhealthy_since
        return since is not None and asyncio.get_running_loop().time() - since > ABANDON_SECONDS

    def close(self) -> None:
        """Stop monitoring a pod that has left the group. Its agent gets time to drain it."""
        self._task.cancel()
        if container := self.container:
            if container.health is PodHealth.HEALTHY:
                container.health = PodHealth.DRAINING
            asyncio.get_running_loop().call_later(self._grace + 1, container.kill_all)

    async def _monitor_containers(self) -> None:
        while True:
            if node := await self._runtime.node_of(self.pod.uid):
                container = self.container = ContainerActors(
                    self._runtime, node, self._role, self._grace
                )
                container.start_standbys(self._role.ranks_per_pod)
                await self._monitor_heartbeats(container)
                self._set_health(container, PodHealth.LOST)
                container.kill_all()
                if container.heartbeat.draining or container.heartbeat.serial < 0:
                    await asyncio.sleep(_RETRY_SECONDS)  # Another agent would fare no better now.
            await asyncio.sleep(POLL_SECONDS)

    async def _monitor_heartbeats(self, container: ContainerActors) -> None:
        """Return when the agent is dead, or the pod has a newer container."""
        missed = 0
        pending: asyncio.Future[Heartbeat] | None = None
        try:
            while True:
                after = container.heartbeat.serial
                pending = pending or asyncio.ensure_future(container.agent.heartbeat(after))
                try:
                    heartbeat = await asyncio.wait_for(asyncio.shield(pending), _MISSED_SECONDS)
                except asyncio.TimeoutError:
                    missed += 1
                    if missed >= MISSED_HEARTBEATS and container.health:
                        self._set_health(container, PodHealth.UNREACHABLE)
                except ActorUnavailable:
                    pending = None
                    self._set_health(container, PodHealth.LOST)
                    await asyncio.sleep(POLL_SECONDS)
                except ActorCallError as error:
                    _log.info("The agent of pod %s ended: %s", self.pod.name, error)
                    return
                else:
                    pending, missed = None, 0
                    container.record(heartbeat)
                    health = PodHealth.DRAINING if heartbeat.draining else PodHealth.HEALTHY
                    self._set_health(container, health)
                    continue
                if await self._runtime.node_of(self.pod.uid) != container.node:
                    return
        finally:
            if pending:
                pending.cancel()  # Or asyncio logs its error, when the agent ends, as unhandled.

    def _set_health(self, container: ContainerActors, health: PodHealth) -> None:
        if container.health not in (health, PodHealth.DRAINING):
            container.health = health
            self.health_changes += 1
        if health is PodHealth.HEALTHY:
            self._unhealthy_since = None
        elif self._unhealthy_since is None:
            self._unhealthy_since = asyncio.get_running_loop().time()
            asyncio.get_running_loop().call_later(ABANDON_SECONDS + 1, self._notify, self)
        self._notify(self)
