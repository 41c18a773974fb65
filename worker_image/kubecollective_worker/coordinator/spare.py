"""Gets a pod that holds no rank ready to take some: stops its old ones, checks it, preloads it."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Callable
from dataclasses import replace

from kubecollective_worker.contracts.protocol import MAX_MESSAGE, NOT_RETRIED, Desired, DesiredRole
from kubecollective_worker.coordinator.actor_runtime import ActorCallError, RankHandle
from kubecollective_worker.coordinator.epoch import Epoch, rank_infos
from kubecollective_worker.coordinator.packages import GroupPackages
from kubecollective_worker.coordinator.pod_monitor import PodMonitor
from kubecollective_worker.coordinator.step_work import StepFailed, gather_by_rank
from kubecollective_worker.host.critical_task import critical_task

#: A check has processes of its own, so its epoch only has to be no real one.
CHECK_EPOCH = 2**40
RECHECK_SECONDS = 60.0
_LONGEST_PAUSE_SECONDS = 10.0


class Spare:
    """It lasts while the pod is healthy and outside the world."""

    def __init__(
        self,
        monitor: PodMonitor,
        role: DesiredRole,
        desired: Desired,
        packages: GroupPackages,
        latest_epoch: Callable[[], Epoch | None],
        changed: Callable[[Spare], None],
    ) -> None:
        assert monitor.container
        self.monitor, self.health_changes = monitor, monitor.health_changes
        self.ready_since = math.inf
        #: Why its check has failed.
        self.trouble = ""
        self._container, self._role, self._desired = monitor.container, role, desired
        self._packages, self._latest_epoch, self._changed = packages, latest_epoch, changed
        self._task = critical_task(self._prepare())

    @property
    def is_ready(self) -> bool:
        return self.ready_since < math.inf

    def close(self) -> None:
        self._task.cancel()

    async def _prepare(self) -> None:
        await self.monitor.stop_ranks(save=False)
        await self._packages.install_on(self._role.name, self.monitor.pod.name, self._container)
        if not await self._check_until_passed():
            return
        self._container.checked = True
        self.trouble, self.ready_since = "", asyncio.get_running_loop().time()
        if self._desired.standby and not self._role.command:
            self._container.start_standbys(self._role.ranks_per_pod)
        self._changed(self)
        pause = 0.25
        while self._role.command and self._role.preload:
            if await self._preload():
                return
            await asyncio.sleep(pause := min(pause * 1.25, _LONGEST_PAUSE_SECONDS))

    async def _check_until_passed(self) -> bool:
        while True:
            try:
                with self._container.borrowed(self._role.ranks_per_pod) as actors:
                    await self._check(actors)
            except StepFailed as failed:
                self._container.checked = False
                before = self.trouble
                self.trouble = f"{failed.error.reason}: {failed}"[:MAX_MESSAGE]
                if not before:
                    self._changed(self)
                if failed.error.reason in NOT_RETRIED:
                    return False
                await asyncio.sleep(RECHECK_SECONDS)
            else:
                return True

    async def _check(self, actors: list[RankHandle]) -> None:
        """Form and verify a world of the pod's own ranks, on the role's backend and GPUs."""
        infos = rank_infos(CHECK_EPOCH, self._role, [self._container])
        seconds = self._desired.rendezvous_seconds
        await gather_by_rank({rank: actor.start() for rank, actor in enumerate(actors)})
        (master,) = await gather_by_rank({0: actors[0].open_store(infos[0])}, seconds)
        await gather_by_rank(
            {info.rank: actors[info.rank].join(info, master, seconds) for info in infos}, seconds
        )
        await gather_by_rank(
            {info.rank: actors[info.rank].verify(info, False) for info in infos}, seconds
        )

    async def _preload(self) -> bool:
        """Have processes wait with the imports that a member's script has made, once it has."""
        epoch = self._latest_epoch()
        if not (epoch and epoch.launch_of_job) or epoch.ending.done():
            return False
        model = epoch.containers[-1]  # Rank 0 may import more than the others.
        infos = [
            replace(info, host=self._container.node.host)
            for info in epoch.rank_infos[-self._role.ranks_per_pod :]
        ]
        with contextlib.suppress(ActorCallError, asyncio.TimeoutError):
            asked = model.agent.import_records()
            if records := await asyncio.wait_for(asked, _LONGEST_PAUSE_SECONDS):
                await self._container.agent.preload(infos, epoch.launch_of_job, records)
                return True
        return False
