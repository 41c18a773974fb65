"""The pods that the operator has given a role: which of them hold ranks, and which are spares."""

from __future__ import annotations

import asyncio
import hashlib
import math
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import replace

from kubecollective_worker.agent.actor import GracePeriods
from kubecollective_worker.contracts.protocol import (
    LEASE_SECONDS,
    Desired,
    DesiredPod,
    DesiredRole,
    SpareReport,
)
from kubecollective_worker.coordinator import membership
from kubecollective_worker.coordinator.actor_runtime import ActorRuntime
from kubecollective_worker.coordinator.container_actors import ContainerActors
from kubecollective_worker.coordinator.epoch import Epoch
from kubecollective_worker.coordinator.fence import Fence
from kubecollective_worker.coordinator.membership import Membership, Sizes
from kubecollective_worker.coordinator.packages import GroupPackages
from kubecollective_worker.coordinator.pod_monitor import PodMonitor
from kubecollective_worker.coordinator.spare import Spare
from kubecollective_worker.host.critical_task import critical_task

#: A rank that waits for a lost pod cannot act on SIGTERM, and would only hold up the next attempt.
_BLOCKED_GRACE_SECONDS = 1.0


class Pool:
    def __init__(
        self,
        role: DesiredRole,
        runtime: ActorRuntime,
        packages: GroupPackages,
        on_heartbeat: Callable[[PodMonitor], None],
        on_spare: Callable[[Spare], None],
    ) -> None:
        #: By pod uid.
        self.monitors: dict[str, PodMonitor] = {}
        self.spares: dict[str, Spare] = {}
        self.membership = Membership()
        #: The uids of pods that were too slow, and the nodes that this role has found at fault.
        self.retired: set[str] = set()
        self.avoided_nodes: set[str] = set()
        #: The uids of pods that hold no rank until they have passed a check.
        self.suspects: set[str] = set()
        self._role, self._runtime, self._packages = role, runtime, packages
        self._on_heartbeat, self._on_spare = on_heartbeat, on_spare
        self._desired: Desired | None = None
        self._epoch: Epoch | None = None
        self._created = asyncio.get_running_loop().time()
        #: By uid, for each pod that has left the pool: done once no rank runs in it.
        self._leaving: dict[str, asyncio.Future[None]] = {}
        #: The same for each pod in the pool that is outside the latest epoch.
        self._stopping: dict[str, asyncio.Future[None]] = {}

    def configure(self, desired: Desired, role: DesiredRole, takes_pods: bool) -> list[PodMonitor]:
        """Follow the operator's pods, and return the monitors of those that have left."""
        self._desired, self._role = desired, role
        grace = _grace_periods(desired, role)
        wanted = {pod.uid: pod for pod in role.pods}
        self._leaving = {uid: left for uid, left in self._leaving.items() if not left.done()}
        for uid, monitor in self.monitors.items():
            monitor.configure(wanted.get(uid, monitor.pod), role, grace)
        gone = [self.monitors.pop(uid) for uid in self.monitors.keys() - wanted.keys()]
        self._leaving |= {monitor.pod.uid: monitor.close() for monitor in gone}
        for uid, pod in wanted.items() if takes_pods else ():
            if uid not in self.monitors:
                fence = Fence(desired.first_epoch - 1, self._earlier_lease_end(desired))
                after = self._leaving.get(uid)
                self.monitors[uid] = PodMonitor(
                    pod, role, grace, self._runtime, self._on_heartbeat, fence, after
                )
        self.retired &= wanted.keys()
        self.suspects &= wanted.keys() if role.outlives_pods else set()
        if not desired.avoid_node_after:
            self.avoided_nodes.clear()
        return gone

    def choose(self, may_grow: bool) -> None:
        """Bring `membership` up to date."""
        role = self._role
        if role.chooses_members:
            sizes, now = self._sizes(), asyncio.get_running_loop().time()
            self.membership = membership.choose(self.membership, self._pods(), sizes, now, may_grow)
            return
        by_rank = {monitor.pod.first_rank: uid for uid, monitor in self.monitors.items()}
        places = tuple(by_rank.get(i * role.ranks_per_pod, "") for i in range(role.replicas))
        complete = self.are_healthy(places)
        self.membership = Membership(places, complete, was_below_least=not complete)

    def move_ranks(self, uid: str) -> None:
        self.membership = membership.moved(self.membership, uid, self._pods())

    def are_healthy(self, uids: tuple[str, ...]) -> bool:
        return all(uid in self.monitors and self.monitors[uid].healthy for uid in uids)

    def digest(self) -> str:
        """Of the members and their health changes. Empty unless an epoch can form on them."""
        if not self.membership.complete:
            return ""
        pods = [(uid, self.monitors[uid].health_changes) for uid in self.membership.pods]
        return hashlib.sha256(repr(pods).encode()).hexdigest()

    def is_checked(self) -> bool:
        """Whether the membership is complete, and each member has passed a verification."""
        containers = (self.monitors[uid].container for uid in self.membership.pods)
        return self.membership.complete and all(each and each.checked for each in containers)

    def members(self) -> list[tuple[DesiredPod, ContainerActors]]:
        """Of a complete membership: each pod with its ranks, and its container."""
        return [
            (replace(monitor.pod, first_rank=index * self._role.ranks_per_pod), monitor.container)
            for index, monitor in enumerate(self.monitors[uid] for uid in self.membership.pods)
            if monitor.container
        ]

    def begin(self, epoch: Epoch) -> None:
        """Record an epoch's members, and stop the ranks in all other pods."""
        before, self._epoch = self._epoch, epoch
        same_size = before and len(before.members) == len(epoch.members)
        places = {pod.uid: pod.first_rank for pod, _ in before.members} if before else {}
        for pod, container in epoch.members:
            self.monitors[pod.uid].fence.last_epoch = epoch.number
            if not same_size or places.get(pod.uid) != pod.first_rank:
                container.retire_ranks("its pod was given other ranks")
        others = self.monitors.keys() - set(self.membership.pods)
        for uid in others:
            if outside := self.monitors[uid].container:
                outside.drop_ranks()
        self._stopping = {
            uid: critical_task(self.monitors[uid].stop_ranks(save=False)) for uid in others
        }

    async def install_packages(self, epoch: Epoch) -> None:
        await self._packages.install_on_members(self._role.name, epoch.members)

    def same_packages(self, epoch: Epoch) -> AbstractAsyncContextManager[None]:
        return self._packages.unchanged_on(self._role.name, epoch.members)

    async def until_others_stop(self) -> None:
        """Wait until no rank runs outside the latest epoch's pods."""
        if waits := [*self._leaving.values(), *self._stopping.values()]:
            await asyncio.wait(waits)

    def tend_spares(self, wanted: bool) -> None:
        """Have a `Spare` for each pod that could take ranks and has none, or for no pod."""
        members = set(self.membership.pods) - self.suspects
        outside = {
            uid: monitor
            for uid, monitor in (self.monitors.items() if wanted and self.membership.pods else ())
            if uid not in members and monitor.healthy and not self._is_unwanted(monitor)
        }
        for uid, spare in list(self.spares.items()):
            monitor = outside.get(uid)
            if monitor is not spare.monitor or monitor.health_changes != spare.health_changes:
                self.spares.pop(uid).close()
        for uid in outside.keys() - self.spares.keys():
            assert self._desired
            self.spares[uid] = Spare(
                outside[uid],
                self._role,
                self._desired,
                self._packages,
                lambda: self._epoch,
                self._after_check,
            )

    def ready_spares(self) -> int:
        return sum(spare.is_ready for spare in self.spares.values())

    def could_grow(self) -> bool:
        size = len(self.membership.pods)
        return self._sizes().fit(size + self.ready_spares()) > size

    def spare_reports(self) -> tuple[SpareReport, ...]:
        members = set(self.membership.pods)
        return tuple(
            SpareReport(
                uid,
                answers=monitor.answers,
                ready=uid in self.spares and self.spares[uid].is_ready,
                trouble=self.spares[uid].trouble if uid in self.spares else "",
                retired=uid in self.retired and monitor.fence.has_stopped,
            )
            for uid, monitor in self.monitors.items()
            if uid not in members
        )

    def _after_check(self, spare: Spare) -> None:
        if spare.trouble:
            self.suspects.add(spare.monitor.pod.uid)
        else:
            self.suspects.discard(spare.monitor.pod.uid)
        self._on_spare(spare)

    def _sizes(self) -> Sizes:
        assert self._desired
        role = self._role
        least = role.min_replicas or role.replicas
        return Sizes(least, role.replicas, role.replica_step, self._desired.shrink_after)

    def _pods(self) -> list[membership.Pod]:
        found = []
        for uid, monitor in self.monitors.items():
            spare, wanted = self.spares.get(uid), not self._is_unwanted(monitor)
            found.append(
                membership.Pod(
                    uid,
                    monitor.pod.location or (monitor.pod.node,),
                    usable=wanted and monitor.healthy and uid not in self.suspects,
                    starting=wanted and not monitor.health_changes,
                    ready_since=spare.ready_since if spare else math.inf,
                )
            )
        return found

    def _is_unwanted(self, monitor: PodMonitor) -> bool:
        assert self._desired
        node = monitor.pod.node
        avoided = node in self.avoided_nodes or node in self._desired.avoided_nodes
        return avoided or monitor.pod.uid in self.retired

    def _earlier_lease_end(self, desired: Desired) -> float:
        """Until when the ranks of an earlier coordinator may run."""
        return self._created + LEASE_SECONDS if desired.first_epoch > 1 else 0.0


def _grace_periods(desired: Desired, role: DesiredRole) -> GracePeriods:
    to_save = desired.grace_seconds if role.stop_seconds is None else role.stop_seconds
    when_blocked = _BLOCKED_GRACE_SECONDS if role.outlives_pods else math.inf
    return GracePeriods(desired.grace_seconds, to_save, when_blocked)
