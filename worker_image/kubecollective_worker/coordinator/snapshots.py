"""Tells the stores in a role's pods where to send their copies, and which pods will leave."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Collection, Iterable
from dataclasses import replace

from kubecollective_worker.contracts.ranks import Address
from kubecollective_worker.contracts.snapshots import STOP_ORDER_SECONDS, Stop, StoreSettings
from kubecollective_worker.coordinator import copies
from kubecollective_worker.coordinator.container_actors import ContainerActors
from kubecollective_worker.coordinator.epoch import Epoch
from kubecollective_worker.coordinator.pod_monitor import PodMonitor
from kubecollective_worker.coordinator.pool import Pool
from kubecollective_worker.host.critical_task import critical_task


class RoleSnapshots:
    """It does nothing for a role without snapshots. Stores die with their coordinator."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._secret = secrets.token_hex()
        #: The latest epoch that was launched, what all its pods share, and its members.
        self._epoch: Epoch | None = None
        self._common: StoreSettings | None = None
        self._members: dict[str, PodMonitor] = {}
        self._stop: Stop | None = None
        self._is_over = False
        #: Where the copies go, and the nodes of the spares that this was worked out for.
        self._targets: copies.Targets = {}
        self._spares: dict[str, str] | None = None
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
        earlier = self._common
        self._common = StoreSettings(
            secret=self._secret,
            epoch=epoch.number,
            state_epoch=epoch.number if role.command else epoch.state_epoch,
            memory=role.snapshot_memory,
            copies=role.snapshot_copies,
            world_size=len(epoch.rank_infos),
            least_pods=role.min_replicas or role.replicas,
            is_elastic=bool(role.min_replicas),
            restarted=earlier.secret == self._secret if earlier else epoch.desired.first_epoch > 1,
        )
        self._members = {pod.uid: self._pool.monitors[pod.uid] for pod, _ in epoch.members}
        self._epoch, self._stop, self._spares = epoch, None, None
        self.update()
        await self._until_answered()

    def stop(self, stop: Stop) -> None:
        """The epoch is ended on purpose."""
        self._stop = max(stop, self._stop or stop, key=list(Stop).index)
        self.update()

    def end(self) -> None:
        """No epoch will follow, so no pod stays."""
        self._is_over = True
        self.stop(Stop.CHECKPOINT)

    def on_heartbeat(self, container: ContainerActors) -> None:
        stopping = self._stop in (Stop.SNAPSHOT, Stop.CHECKPOINT)
        if stopping and self._epoch and self._epoch.exits(container):
            self.stop(Stop.TOO_LATE)

    def update(self) -> None:
        """Call it when pods come, go or change their health."""
        if not self._common:
            return
        pods = self._pool.monitors | self._members
        stores = {uid: address for uid, pod in pods.items() if (address := _address(pod))}
        outside = [uid for uid in stores if uid not in self._members and pods[uid].healthy]
        staying = self._staying([uid for uid in stores if pods[uid].healthy])

        def addresses(uids: Iterable[str]) -> tuple[Address, ...]:
            return tuple(stores[uid] for uid in uids if uid in stores)

        nodes = {uid: pod.pod.node for uid, pod in pods.items()}
        members, spares = ({uid: nodes[uid] for uid in it} for it in (self._members, outside))
        if spares != self._spares:
            self._spares, self._targets = spares, copies.place(members, spares, self._common.copies)
        even_targets = copies.evenly(members, self._common.copies)
        on_other_nodes = all(
            len({nodes[pod] for pod in (uid, *others)}) == self._common.copies
            for uid, others in self._targets.items()
        )
        first, stop, successors = next(iter(members)), self._order(staying), addresses(staying)
        for uid in stores:
            settings = replace(
                self._common,
                on_other_nodes=on_other_nodes,
                targets=addresses(self._targets.get(uid, ())),
                even_targets=addresses(even_targets.get(uid, ())),
                successors=() if uid in staying else successors,
                outsiders=addresses(outside) if uid == first else (),
                stop=stop,
            )
            self._send(pods[uid], settings)
        self._sent = {uid: sent for uid, sent in self._sent.items() if uid in pods}

    def _staying(self, healthy: list[str]) -> dict[str, None]:
        """The next epoch's members as far as they are known, or else any pod."""
        chosen = set(self._pool.membership.pods)
        pooled = [uid for uid in healthy if uid in self._pool.monitors and not self._is_over]
        return dict.fromkeys([uid for uid in pooled if uid in chosen] or pooled)

    def _order(self, staying: Collection[str]) -> Stop | None:
        if self._stop and not all(pod.answers for pod in self._members.values()):
            return Stop.TOO_LATE
        return Stop.CHECKPOINT if self._stop is Stop.SNAPSHOT and not staying else self._stop

    def _send(self, pod: PodMonitor, settings: StoreSettings) -> None:
        assert pod.container
        if pod.answers and self._sent.get(pod.pod.uid) != (settings, pod.container):
            self._sent[pod.pod.uid] = (settings, pod.container)
            answer = pod.container.agent.configure_snapshots(settings)
            self._answers[pod] = critical_task(pod.while_it_answers(answer))

    async def _until_answered(self) -> None:
        """Wait for the members, and briefly for other pods."""
        answers, self._answers = self._answers, {}
        if answers:
            await asyncio.wait(answers.values(), timeout=STOP_ORDER_SECONDS)
        if due := [answers[pod] for pod in self._members.values() if pod in answers]:
            await asyncio.wait(due)


def _address(pod: PodMonitor) -> Address | None:
    return pod.container.heartbeat.snapshot_store if pod.container else None
