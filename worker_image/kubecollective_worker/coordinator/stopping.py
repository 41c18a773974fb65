"""Stops a role's ranks, or only frees them, when its epoch is over."""

from __future__ import annotations

import asyncio
import contextlib

from kubecollective_worker.contracts.protocol import (
    DesiredRole,
    Step,
)
from kubecollective_worker.coordinator import state_machine
from kubecollective_worker.coordinator.actor_runtime import (
    ActorCallError,
)
from kubecollective_worker.coordinator.container_actors import ContainerActors
from kubecollective_worker.coordinator.diagnosis import PodHealth
from kubecollective_worker.coordinator.pool import Pool


async def stop_job(pool: Pool, spec: DesiredRole) -> None:
    """Wait while the job saves, also in terminating pods: it dies with this process."""
    answering = (PodHealth.HEALTHY, PodHealth.DRAINING)
    stopping = [
        monitor.stop_ranks(save=True)
        for monitor in pool.monitors.values()
        # The operator cannot tell from the members that a silent pod had ranks.
        if spec.outlives_pods or (monitor.container and monitor.container.health in answering)
        if spec.command
    ]
    await asyncio.gather(pool.until_others_stop(), *stopping)


async def unblock_ranks(
    pool: Pool, spec: DesiredRole, role: state_machine.RoleState, replaces_all: bool
) -> None:
    """Unblock the ranks of the epoch that is over, and if no other will follow, end them."""

    async def unblock(container: ContainerActors) -> None:
        with contextlib.suppress(ActorCallError):
            await container.agent.end(role.epoch)
            if role.step is not Step.WAITING:
                await container.kill_ranks_and_standbys(leave_epoch=role.epoch)
                if spec.preload:
                    await container.agent.stop_preloading()
                if role.step is Step.STOPPING:
                    await container.agent.flush_log()
            elif replaces_all:
                await container.kill_ranks()
                container.start_standbys(spec.ranks_per_pod)

    monitors, spares = pool.monitors, pool.spares
    healthy = [m.container for uid, m in monitors.items() if m.healthy and uid not in spares]
    await asyncio.gather(*(unblock(container) for container in healthy if container))
