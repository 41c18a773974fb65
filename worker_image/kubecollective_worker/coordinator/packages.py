"""Keeps the same packages on all of a role's pods, and changes them on all pods or on none.

A change is resolved once for each role, because roles may differ in their image. The pins are then
staged in every pod, and only when that has worked does any pod switch to them. A pod that comes
later installs the same pins before it gets ranks.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import TypeVar

from kubecollective_worker.contracts.packages import (
    PackageLock,
    PackagesReport,
    RolePins,
    lock_refusal,
    name_of,
    refusal,
    shortened,
)
from kubecollective_worker.contracts.protocol import MAX_MESSAGE, Desired, DesiredPod
from kubecollective_worker.coordinator.actor_runtime import ActorCallError, ActorRaised
from kubecollective_worker.coordinator.container_actors import ContainerActors
from kubecollective_worker.coordinator.node_cache import POLL_SECONDS
from kubecollective_worker.coordinator.pod_monitor import PodMonitor
from kubecollective_worker.coordinator.step_work import first_of
from kubecollective_worker.host.critical_task import critical_task

T = TypeVar("T")
Members = Sequence[tuple[DesiredPod, ContainerActors]]

FIRST_RETRY_SECONDS = 10.0
LONGEST_RETRY_SECONDS = 300.0


class ChangeFailed(Exception):
    """No pod has changed. The first line says where it failed, and the rest is the installer's."""


class GroupPackages:
    def __init__(
        self,
        monitors: Callable[[], Mapping[str, Iterable[PodMonitor]]],
        publish: Callable[[], None],
    ) -> None:
        """`monitors` gives each role's. `publish` is called when `report` may have changed."""
        self.lock = PackageLock(stale=True)
        self._monitors, self._publish = monitors, publish
        self._desired: Desired | None = None
        #: Whether a new coordinator has yet to try the spec, before it falls back on its lock.
        self._starting = True
        self._following: asyncio.Task[None] | None = None
        self._changing = asyncio.Lock()
        self._lock_changed = asyncio.Event()
        self._spec_failure = ""
        self._pod_failures: dict[ContainerActors, str] = {}
        #: The members that keep a role from forming, and how many roles are starting their job.
        self._awaited: list[ContainerActors] = []
        self._launches = 0

    @property
    def is_changing(self) -> bool:
        return self._changing.locked()

    @property
    def is_stored(self) -> bool:
        """Whether the lock is in the status, where it outlives this coordinator."""
        return self._desired is not None and self._desired.package_lock == self.lock

    @property
    def report(self) -> PackagesReport | None:
        if not self._desired:
            return None
        of_members = (self._pod_failures.get(container) for container in self._awaited)
        obstacle = self._spec_failure if self.lock.stale else next(filter(None, of_members), "")
        failure = self._spec_failure or next(iter(self._pod_failures.values()), "")
        return PackagesReport(
            self._desired.packages,
            None if self.lock.stale else self.lock,
            shortened(failure, MAX_MESSAGE),
            waiting=bool(self._awaited),
            obstacle=shortened(obstacle, MAX_MESSAGE),
        )

    def configure(self, desired: Desired) -> None:
        before, self._desired = self._desired, desired
        if not before:
            needs_none = not (desired.packages or desired.package_lock.added)
            self.lock = PackageLock() if needs_none else desired.package_lock
        elif before.packages == desired.packages and not desired.stop:
            return
        if self._following:
            self._following.cancel()
        self._spec_failure = ""
        if self._follows_spec():
            self._starting = False
        elif not desired.stop:
            self._following = critical_task(self._follow_spec())
        self._wake()

    async def add(self, requirements: tuple[str, ...]) -> None:
        """Install these too, in place of any that were added with the same names."""
        while not self._desired:
            await self._lock_changed.wait()
        async with self._changing:
            added = (*_without_names(self.lock.added, requirements), *dict.fromkeys(requirements))
            if why := refusal(added):
                raise ChangeFailed(why)
            if self.lock.stale:
                await self._change(self._desired.packages, added)
            elif set(added) != set(self.lock.added):
                await self._change(self.lock.from_spec, added)

    async def install_on(self, role: str, pod: str, container: ContainerActors) -> None:
        """Return once a pod has the packages that are in force, however many tries that takes."""

        async def install(pins: tuple[str, ...]) -> None:
            await container.agent.stage_packages(pins)
            if pins == self.lock.pins(role):
                await container.switch_packages(pins)

        pauses = _pauses()
        try:
            while not self._has_them(role, container):
                changed = self._lock_changed
                if self._starting or self.lock.stale:
                    await changed.wait()
                    continue
                try:
                    await first_of(install(self.lock.pins(role)), changed.wait())
                except ActorCallError as error:
                    if isinstance(error, ActorRaised):  # The heartbeats show any other.
                        self._pod_failures[container] = _describe(pod, error)
                        self._publish()
                    await first_of(asyncio.sleep(next(pauses)), changed.wait())
        finally:
            if self._pod_failures.pop(container, None):
                self._publish()

    async def install_on_members(self, role: str, members: Members) -> None:
        """As `install_on`, for the pods of an epoch."""
        while lacking := {pod.name: c for pod, c in members if not self._has_them(role, c)}:
            self._awaited += lacking.values()
            self._publish()
            try:
                await _all(self.install_on(role, *member) for member in lacking.items())
            finally:
                for container in lacking.values():
                    self._awaited.remove(container)
                self._publish()

    @contextlib.asynccontextmanager
    async def unchanged_on(self, role: str, members: Members) -> AsyncIterator[None]:
        """Install the packages, and let no pod switch to others while a job's ranks start."""
        await self.install_on_members(role, members)
        self._launches += 1
        try:
            yield
        finally:
            self._launches -= 1

    def _has_them(self, role: str, container: ContainerActors) -> bool:
        in_force = not (self._starting or self.lock.stale)
        return in_force and container.packages == self.lock.pins(role)

    def _follows_spec(self) -> bool:
        assert self._desired
        return not self.lock.stale and self.lock.from_spec == self._desired.packages

    async def _follow_spec(self) -> None:
        pauses = _pauses()
        while not self._follows_spec():
            try:
                async with self._changing:
                    assert self._desired
                    wanted = self._desired.packages
                    new = [each for each in wanted if each not in self.lock.from_spec]
                    await self._change(wanted, _without_names(self.lock.added, new))
            except ChangeFailed as failed:
                self._spec_failure, self._starting = str(failed), False
                self._wake()
                self._publish()
                await asyncio.sleep(next(pauses))

    async def _change(self, from_spec: tuple[str, ...], added: tuple[str, ...]) -> None:
        try:
            lock = await self._stage(from_spec, added)
        except (ChangeFailed, asyncio.CancelledError):
            await _all(
                monitor.while_it_answers(container.agent.give_up_packages(self.lock.pins(role)))
                for role, monitor, container in self._pods()
            )
            raise
        switches = [
            monitor.while_it_answers(container.switch_packages(lock.pins(role)))
            for role, monitor, container in self._pods()
        ]
        self.lock, self._starting = lock, False
        if self._follows_spec():
            self._spec_failure = ""
        await asyncio.shield(critical_task(self._announce_after(switches)))

    async def _stage(self, from_spec: tuple[str, ...], added: tuple[str, ...]) -> PackageLock:
        """Resolve the requirements, and return once every pod can switch to the result."""
        resolved = await _all(self._resolve(role, from_spec + added) for role in self._monitors())
        lock = PackageLock(from_spec, added, tuple(each for each in resolved if each.pins))
        if why := lock_refusal(lock):
            raise ChangeFailed(f"The packages cannot be installed: {why}")
        staged: set[ContainerActors] = set()

        async def stage(role: str, monitor: PodMonitor, container: ContainerActors) -> None:
            with contextlib.suppress(_PodLost):
                await _ask(monitor, container, container.agent.stage_packages(lock.pins(role)))
                staged.add(container)

        # Pods may come meanwhile. Nothing is awaited between the last look and the switch.
        while (rest := [pod for pod in self._pods() if pod[2] not in staged]) or self._launches:
            await (_all(stage(*pod) for pod in rest) if rest else asyncio.sleep(POLL_SECONDS))
        return lock

    async def _announce_after(self, switches: Iterable[Awaitable[None]]) -> None:
        await asyncio.gather(*switches)
        self._wake()
        self._publish()

    async def _resolve(self, role: str, requirements: tuple[str, ...]) -> RolePins:
        known = self.lock.from_spec + self.lock.added
        new_urls = [each for each in requirements if "@" in each and each not in known]
        prefer = _without_names(self.lock.pins(role), new_urls)
        while requirements:
            for _, monitor, container in [pod for pod in self._pods() if pod[0] == role][:1]:
                with contextlib.suppress(_PodLost):
                    asked = container.agent.resolve_packages(requirements, prefer)
                    return RolePins(role, await _ask(monitor, container, asked))
            await asyncio.sleep(POLL_SECONDS)
        return RolePins(role)

    def _pods(self) -> list[tuple[str, PodMonitor, ContainerActors]]:
        """The healthy ones, each with its role."""
        return [
            (role, monitor, monitor.container)
            for role, monitors in self._monitors().items()
            for monitor in monitors
            if monitor.container and monitor.healthy
        ]

    def _wake(self) -> None:
        self._lock_changed.set()
        self._lock_changed = asyncio.Event()


class _PodLost(Exception):
    """A pod has gone, or stopped answering, during a call."""


async def _ask(monitor: PodMonitor, container: ContainerActors, call: Awaitable[T]) -> T:
    async def answer() -> T:
        return await call

    asking = asyncio.ensure_future(answer())
    try:
        while not asking.done():
            if monitor.container is not container or not monitor.healthy:
                raise _PodLost
            await asyncio.wait([asking], timeout=POLL_SECONDS)
        return asking.result()
    except ActorRaised as error:
        raise ChangeFailed(_describe(monitor.pod.name, error)) from None
    except ActorCallError:
        await asyncio.sleep(POLL_SECONDS)  # for its monitor to notice too
        raise _PodLost from None
    finally:
        asking.cancel()


async def _all(work: Iterable[Awaitable[T]]) -> list[T]:
    """As `asyncio.gather`, but the first error cancels the rest."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _describe(pod: str, error: ActorRaised) -> str:
    return f"The packages cannot be installed in pod {pod}: {error.cause}"


def _without_names(requirements: Iterable[str], others: Iterable[str]) -> tuple[str, ...]:
    names = set(map(name_of, others))
    return tuple(each for each in requirements if name_of(each) not in names)


def _pauses() -> Iterator[float]:
    pause = FIRST_RETRY_SECONDS
    while True:
        yield pause
        pause = min(2 * pause, LONGEST_RETRY_SECONDS)
