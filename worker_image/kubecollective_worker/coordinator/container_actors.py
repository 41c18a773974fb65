"""Starts, reuses and kills the actors in one worker container."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Iterator
from dataclasses import dataclass, replace

from kubecollective_worker.agent.actor import GracePeriods
from kubecollective_worker.contracts.heartbeat import Heartbeat
from kubecollective_worker.contracts.protocol import DesiredRole
from kubecollective_worker.coordinator.actor_runtime import (
    ActorCallError,
    ActorRaised,
    ActorRuntime,
    RankHandle,
    RayNode,
)
from kubecollective_worker.coordinator.diagnosis import PodHealth

#: How long a rank may take to leave an epoch that is over, before its process is replaced.
LEAVE_SECONDS = 10.0


@dataclass
class RankProcess:
    """A rank actor, which holds a rank or is a standby."""

    actor: RankHandle
    #: 0 until it has imported torch.
    pid: int = 0
    #: The epoch in which it became a rank.
    first_epoch: int = 0
    #: It has built the user's actor, if the role has one.
    has_actor: bool = False
    #: Why it could not be used again, as a clause.
    unfit: str = ""
    #: It was only too slow to leave an epoch.
    slow: bool = False


class ContainerActors:
    """The agent, ranks and standbys in one run of a pod's container. They end with it."""

    def __init__(
        self, runtime: ActorRuntime, node: RayNode, role: DesiredRole, grace: GracePeriods
    ) -> None:
        self.node = node
        #: The latest one.
        self.heartbeat = Heartbeat(serial=-1)
        #: None until the first heartbeat.
        self.health: PodHealth | None = None
        #: Whether it has passed a verification, in its role's world or in one of its own.
        self.checked = False
        #: The pins that are in force in it. None while it switches.
        self.packages: tuple[str, ...] | None = ()
        #: By local rank.
        self.ranks: dict[int, RankProcess] = {}
        self._standbys: list[RankProcess] = []
        self._role = role
        self._runtime = runtime
        self.agent = runtime.start_agent(node, role.gpus_per_pod, grace)
        if role.snapshot_memory:
            self.agent.open_snapshot_store(node.host)

    def record(self, heartbeat: Heartbeat) -> None:
        """Keep a heartbeat unless a later one is known. Answers can overtake each other."""
        if heartbeat.serial >= self.heartbeat.serial:
            self.heartbeat = heartbeat

    def start_standbys(self, count: int) -> None:
        """Start standby processes until there are `count`. They import torch in the background."""
        while len(self._standbys) < count:
            self._standbys.append(self._new_process())

    def switch_packages(self, pins: tuple[str, ...]) -> Awaitable[None]:
        """Put staged pins in force, and renew the standbys if their imports may be outdated."""
        switched, self.packages = self.agent.switch_packages(pins), None

        async def finish() -> None:
            if await switched:
                count = len(self._standbys)
                self._drop_standbys()
                self.start_standbys(count)
            self.packages = pins

        return asyncio.shield(finish())

    @contextlib.contextmanager
    def borrowed(self, count: int) -> Iterator[list[RankHandle]]:
        """So many processes, standbys if there are any, that are killed afterwards."""
        self.start_standbys(count)
        actors = [self._standbys.pop().actor for _ in range(count)]
        try:
            yield actors
        finally:
            for actor in actors:
                self._runtime.kill(actor)

    def retire_ranks(self, why: str) -> None:
        """Have the next epoch replace the ranks' processes."""
        for process in self.ranks.values():
            process.unfit = process.unfit or why

    def drop_ranks(self) -> None:
        """Kill the ranks' processes, and wait for none."""
        while self.ranks:
            self._runtime.kill(self.ranks.popitem()[1].actor)

    async def prepare_rank(self, local_rank: int, epoch: int, replace_processes: bool) -> int:
        """Give a local rank a process that is free for `epoch`, and return its pid.

        That is its old process if possible, or else a standby, or else a new one.
        """
        if (
            (old := self.ranks.get(local_rank))
            and not (replace_processes or old.unfit)
            and await self._leave(old, epoch - 1)
        ):
            return old.pid
        await self.kill_rank(local_rank)
        if self._standbys:
            standby = self.ranks[local_rank] = self._standbys.pop(0)
            with contextlib.suppress(ActorCallError, asyncio.TimeoutError):
                return await self._wait_until_started(standby, epoch)
            await self.kill_rank(local_rank)
        new = self.ranks[local_rank] = self._new_process()
        return await self._wait_until_started(new, epoch)

    async def kill_rank(self, local_rank: int) -> None:
        if process := self.ranks.pop(local_rank, None):
            self._runtime.kill(process.actor)
            if process.pid:
                await self.agent.kill(process.pid)

    async def kill_ranks(self) -> None:
        await asyncio.gather(*(self.kill_rank(local_rank) for local_rank in list(self.ranks)))

    async def kill_ranks_and_standbys(self, leave_epoch: int | None = None) -> None:
        """With `leave_epoch`, the ranks first get to destroy that epoch's process group."""
        if leave_epoch is not None:
            await asyncio.gather(*(self._leave(p, leave_epoch, 2.0) for p in self.ranks.values()))
        self._drop_standbys()
        await self.kill_ranks()

    def kill_all(self) -> None:
        """Kill every actor, the agent too, and wait for none."""
        self.drop_ranks()
        self._drop_standbys()
        self._runtime.kill(self.agent)

    def _drop_standbys(self) -> None:
        while self._standbys:
            self._runtime.kill(self._standbys.pop().actor)

    def _new_process(self) -> RankProcess:
        actor = self._runtime.start_rank(self.node, replace(self._role, pods=()))
        process = RankProcess(actor)

        def started(future: asyncio.Future[int]) -> None:
            if not future.cancelled() and not future.exception():
                process.pid = future.result()

        asyncio.ensure_future(actor.start()).add_done_callback(started)
        return process

    async def _wait_until_started(self, process: RankProcess, epoch: int) -> int:
        # Importing torch may take any time. A process that has done so must answer promptly.
        process.first_epoch = epoch
        timeout = LEAVE_SECONDS if process.pid else None
        process.pid = int(await asyncio.wait_for(process.actor.start(), timeout))
        return process.pid

    async def _leave(
        self, process: RankProcess, epoch: int, seconds: float = LEAVE_SECONDS
    ) -> bool:
        """Have a process leave an epoch. Returns whether it did, and so can be used again."""
        if any(exit.pid == process.pid for exit in self.heartbeat.exits):
            process.unfit = "it had died"
            return False
        try:
            if not process.pid:
                await self._wait_until_started(process, process.first_epoch)
            await asyncio.wait_for(process.actor.leave(epoch), seconds)
        except asyncio.TimeoutError:
            process.unfit = f"it did not stop its work and leave the old epoch within {seconds:g} s"
            process.slow = True
        except ActorRaised as error:
            process.unfit = f"it could not leave the old epoch: {error.cause}"
        except ActorCallError:
            process.unfit = "it had died"
        return not process.unfit
