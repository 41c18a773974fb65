"""Tells the stores in a role's pods where to send their copies, and which pods will leave."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable
from dataclasses import replace

from kubecollective_worker.contracts.ranks import Address
from kubecollective_worker.contracts.snapshots import STOP_ORDER_SECONDS, Stop, StoreSettings
from kubecollective_worker.coordinator import copies
from kubecollective_worker.coordinator.actor_runtime import ActorCallError
from kubecollective_worker.coordinator.container_actors import ContainerActors
from kubecollective_worker.coordinator.epoch import Epoch
from kubecollective_worker.coordinator.pod_monitor import PodMonitor
from kubecollective_worker.coordinator.pool import Pool
from kubecollective_worker.host.critical_task import critical_task

_POLL_SECONDS = 0.1


class RoleSnapshots:
    """It does nothing for a role without snapshots. Stores die with their coordinator."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._secret = secrets.token_hex()
        #: Of the latest epoch that was launched: what all its pods share, and its members.
        self._common: StoreSettings | None = None
        self._members: dict[str, PodMonitor] = {}
        self._targets: copies.Targets = {}
        self._stopping = self._for_good = False
        #: By uid, the latest orders, the container that got them, and the wait for its answer.
        self._sent: dict[str, tuple[StoreSettings, ContainerActors]] = {}
        self._answers: dict[PodMonitor, asyncio.Task[None]] = {}

    def forget(self) -> None:
        """Have the next epoch begin a new run, with no snapshot."""
        self._secret = secrets.token_hex()

    async def begin(self, epoch: Epoch) -> None:
        """Call it when the last epoch's ranks have stopped, and before this one's start."""
        role = epoch.role
        if not role.snapshot_memory:
            return
        await self._until_answered()
        earlier = self._common
        self._common = StoreSettings(
            secret=self._secret,
            epoch=epoch.number,
            state_epoch=epoch.number if role.command else epoch.state_epoch,
            memory=role.snapshot_memory,
            copies=role.snapshot_copies,
            world_size=len(epoch.rank_infos),
            least_pods=role.min_replicas or role.replicas,
            restarted=earlier.secret == self._secret if earlier else epoch.desired.first_epoch > 1,
        )
        self._members = {pod.uid: self._pool.monitors[pod.uid] for pod, _ in epoch.members}
        self._stopping = self._for_good = False
        self.update()
        await self._until_answered()

    def stop(self, for_good: bool) -> None:
        """The epoch is ended on purpose. With `for_good`, no pod stays."""
        self._stopping, self._for_good = True, for_good
        self.update()

    def update(self) -> None:
        """Call it when pods come, go or change their health."""
        if not self._common:
            return
        pods = self._pool.monitors | self._members
        stores = {uid: address for uid, pod in pods.items() if (address := _address(pod))}
        nodes = {uid: pod.pod.node for uid, pod in pods.items()}
        outside = [uid for uid in stores if uid not in self._members and pods[uid].healthy]
        if self._stopping:
            staying = self._staying([uid for uid in stores if pods[uid].healthy])
            targets = copies.for_stop(self._targets, nodes, staying)
            stops = self._stops(set(staying))
        else:
            members, spares = ({uid: nodes[uid] for uid in it} for it in (self._members, outside))
            targets = self._targets = copies.place(members, spares, self._common.copies)
            stops = {}
        first, outsiders = next(iter(self._members)), tuple(stores[uid] for uid in outside)
        on_other_nodes = all(
            len({nodes[pod] for pod in (uid, *others)}) == self._common.copies
            for uid, others in self._targets.items()
        )
        for uid in stores:
            settings = replace(
                self._common,
                on_other_nodes=on_other_nodes,
                targets=tuple(stores[pod] for pod in targets.get(uid, ()) if pod in stores),
                outsiders=outsiders if uid == first else (),
                stop=stops.get(uid),
            )
            self._send(pods[uid], settings)
        self._sent = {uid: sent for uid, sent in self._sent.items() if uid in pods}

    def _staying(self, healthy: list[str]) -> list[str]:
        """The next epoch's members as far as they are known, or else any pod."""
        chosen = set(self._pool.membership.pods)
        pooled = [] if self._for_good else [uid for uid in healthy if uid in self._pool.monitors]
        return [uid for uid in pooled if uid in chosen] or pooled

    def _stops(self, staying: set[str]) -> dict[str, Stop]:
        if not all(pod.answers for pod in self._members.values()):
            return dict.fromkeys(self._members, Stop.TOO_LATE)
        return {uid: Stop.STAYS if uid in staying else Stop.LEAVES for uid in self._members}

    def _send(self, pod: PodMonitor, settings: StoreSettings) -> None:
        assert pod.container
        if pod.answers and self._sent.get(pod.pod.uid) != (settings, pod.container):
            self._sent[pod.pod.uid] = (settings, pod.container)
            answer = pod.container.agent.configure_snapshots(settings)
            self._answers[pod] = critical_task(_ignoring_failure(answer))

    async def _until_answered(self) -> None:
        """Wait for the members, which may be handing parts over, and briefly for other pods."""
        if self._answers:
            await asyncio.wait(self._answers.values(), timeout=STOP_ORDER_SECONDS)
        members = set(self._members.values())
        while due := [
            task
            for pod, task in self._answers.items()
            if pod in members and pod.answers and not pod.is_silent and not task.done()
        ]:
            await asyncio.wait(due, timeout=_POLL_SECONDS)
        while self._answers:
            self._answers.popitem()[1].cancel()


def _address(pod: PodMonitor) -> Address | None:
    return pod.container.heartbeat.snapshot_store if pod.container else None


async def _ignoring_failure(answer: Awaitable[None]) -> None:
    with contextlib.suppress(ActorCallError):  # The pod's monitor reports that.
        await answer
