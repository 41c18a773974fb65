"""The shell around one role's state: does the work of its step, and reports what happens."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from kubecollective_worker import backends
from kubecollective_worker.contracts.calls import OutputChunk, RankOutcome
from kubecollective_worker.contracts.errors import FormationError, RoleUnavailable
from kubecollective_worker.contracts.protocol import Desired, DesiredRole, Step
from kubecollective_worker.coordinator import state_machine
from kubecollective_worker.coordinator.actor_runtime import (
    ActorCallError,
    ActorRaised,
    ActorRuntime,
)
from kubecollective_worker.coordinator.diagnosis import Presence
from kubecollective_worker.coordinator.epoch import Epoch, StepFailed, step_error
from kubecollective_worker.coordinator.pod_monitor import ContainerActors, PodMonitor
from kubecollective_worker.coordinator.state_machine import (
    Alarm,
    Blamed,
    Done,
    Event,
    RosterChanged,
)
from kubecollective_worker.host.critical_task import critical_task
from kubecollective_worker.sequencing.interface import EpochEnd, Formation

#: A standby imports torch only after the first calls of a new epoch have had the CPU.
_STANDBY_DELAY_SECONDS = 0.5
#: A larger request goes through the object store once, and not once for each rank.
_INLINE_BYTES = 100_000


class RoleRunner:
    """Implements `calls.contract.Ranks`."""

    def __init__(
        self, role: DesiredRole, runtime: ActorRuntime, send: Callable[[Event], None]
    ) -> None:
        self.name = role.name
        self.spec = role
        self.lines: dict[str, PodMonitor] = {}
        self.epoch: Epoch | None = None
        #: For each of the role's links, the last epoch that is over, and how to end the next.
        self.ended_links: dict[str, int] = {}
        self.link_breakers: list[Callable[[], None]] = []
        #: Why the role is stopping, for its callers.
        self.farewell = ""
        self._runtime, self._send = runtime, send
        #: Whether each epoch needs new processes for all ranks.
        self._replaces_all = not backends.named(role.backend).survives_abort
        self._state = state_machine.RoleState()
        self._visits: dict[str, int] = {}
        self._work: asyncio.Task[None] | None = None
        self._moved = asyncio.Event()
        self._calls = 0
        self._latest_call: dict[int, int] = {}
        self._shared: tuple[Any, Any] = (None, None)

    def configure(self, desired: Desired, role: DesiredRole) -> None:
        self.spec = role
        if self.epoch:
            self.epoch.desired = desired
        wanted = {pod.uid: pod for pod in role.pods}
        for uid, line in list(self.lines.items()):
            if wanted.get(uid) != line.pod:
                self.lines.pop(uid).close()
                self._visits.pop(uid, None)
                self._note_absence(line)
        for uid in wanted.keys() - self.lines.keys():
            if not desired.stop and self._state.step not in state_machine.FINAL:
                line = PodMonitor(
                    wanted[uid], role, desired.grace_seconds, self._runtime, self._heard
                )
                self.lines[uid] = line
        self._send(RosterChanged(self.name, self._roster()))

    def follow(self, state: state_machine.State) -> None:
        """Drop the work of the step before, and start that of the role's step."""
        before, role = self._state, state.roles[self.name]
        self._state = role
        if (role.step, role.epoch) == (before.step, before.epoch):
            return
        if self._work:
            self._work.cancel()
        if self.epoch and (role.epoch != before.epoch or role.step in _EPOCH_IS_OVER):
            self._end(self.epoch, EpochEnd(None, state_lost=role.fresh))
        if role.epoch != before.epoch:
            assert state.desired
            members = [(line.pod, line.container) for line in self.lines.values() if line.container]
            self.epoch = Epoch(role.epoch, state.desired, self.spec, members)
        self._work = critical_task(self._do_step(state))
        self._moved.set()
        self._moved = asyncio.Event()

    async def ready(self) -> Epoch:
        while self._state.step is not Step.READY:
            if self._state.step in state_machine.FINAL:
                trouble = self._state.trouble
                why = f": {trouble.message}" if trouble else self.farewell
                raise RoleUnavailable(f"role {self.name} is {self._state.step.value.lower()}{why}")
            await self._moved.wait()
        assert self.epoch
        return self.epoch

    async def formed(self) -> Formation:
        epoch = await self.ready()
        return Formation(epoch.number, len(epoch.rank_infos), epoch.state_epoch)

    def execute(self, epoch: int, rank: int, request: Any) -> Awaitable[RankOutcome]:
        current = self._current(epoch)
        if current is None:
            return asyncio.sleep(0, RankOutcome(None))
        if getattr(request, "size", 0) > _INLINE_BYTES:
            if self._shared[0] is not request:
                self._shared = (request, self._runtime.share(request))
                asyncio.get_running_loop().call_soon(setattr, self, "_shared", (None, None))
            request = self._shared[1]
        self._calls = self._latest_call[rank] = self._calls + 1
        outcome = current.actors[rank].execute(epoch, self._calls, request, self.ended_links)
        return self._outcome(current, rank, outcome)

    async def printed(
        self, epoch: int, offsets: Mapping[int, int | None]
    ) -> Mapping[int, OutputChunk]:
        current = self._current(epoch)
        if current is None:
            return {}
        by_pod: dict[int, dict[int, tuple[int, int]]] = {}
        for rank, offset in offsets.items():
            wanted = (self._latest_call.get(rank, -1), offset or 0)
            by_pod.setdefault(current.rank_infos[rank].pod_index, {})[rank] = wanted
        answers = await asyncio.gather(
            *(
                asyncio.wait_for(current.containers[index].agent.printed(ranks), 2)
                for index, ranks in by_pod.items()
            ),
            return_exceptions=True,
        )
        return {r: piece for pod in answers if isinstance(pod, dict) for r, piece in pod.items()}

    def ended(self, epoch: int) -> Awaitable[EpochEnd]:
        if self.epoch and self.epoch.number == epoch:
            return asyncio.shield(self.epoch.ending)
        return asyncio.sleep(0, EpochEnd(None, state_lost=False))

    def interrupt(self, epoch: int) -> None:
        if current := self._current(epoch):
            for container in current.containers:
                container.agent.interrupt(self._calls)
            self.abandon_links()

    def abandon(self, epoch: int) -> None:
        self._send(Alarm(self.name, epoch))

    def abandon_links(self) -> None:
        for abandon in self.link_breakers:
            abandon()

    async def _outcome(
        self, epoch: Epoch, rank: int, outcome: Awaitable[RankOutcome]
    ) -> RankOutcome:
        """A rank whose GPU has failed lives on, so no agent reports it."""
        try:
            return await outcome
        except ActorRaised as error:
            if isinstance(error.cause, FormationError):
                epoch.error = epoch.error or step_error(rank, error)
                self._send(Alarm(self.name, epoch.number))
            raise

    def _current(self, epoch: int) -> Epoch | None:
        current = self.epoch
        return current if current and current.number == epoch and current.actors else None

    def _end(self, epoch: Epoch, ending: EpochEnd) -> None:
        if not epoch.ending.done():
            state_lost = ending.state_lost or self._replaces_all
            epoch.ending.set_result(EpochEnd(ending.failure, state_lost))

    def _roster(self) -> str:
        lines = self.lines.values()
        if len(lines) < self.spec.replicas or not all(line.present for line in lines):
            return ""
        visits = sorted((line.pod.uid, line.visit) for line in lines)
        return hashlib.sha256(repr(visits).encode()).hexdigest()

    def _note_absence(self, line: PodMonitor) -> None:
        presence = line.container.presence if line.container else None
        if self.epoch and presence and presence is not Presence.PRESENT:
            self.epoch.absences.setdefault(line.pod.uid, presence)

    def _heard(self, line: PodMonitor) -> None:
        if self.lines.get(line.pod.uid) is not line:
            return
        if self._visits.get(line.pod.uid) != line.visit or line.abandoned:
            self._visits[line.pod.uid] = line.visit
            self._note_absence(line)
            self._send(RosterChanged(self.name, self._roster()))
        if line.container and self._state.step in state_machine.LIVE:
            self._inspect(line.container)

    def _inspect(self, container: ContainerActors) -> None:
        epoch = self.epoch
        assert epoch
        exits = epoch.exits(container)
        if self.spec.command and self._state.step is Step.LAUNCHING:
            return  # The verifying processes are ending on purpose. READY looks again.
        if any(exit.code != 0 or exit.halted for exit in exits) or epoch.hung(container):
            self._send(Alarm(self.name, epoch.number))
        elif len(exits) == self.spec.ranks_per_pod and epoch.succeeded():
            self._send(Done(self.name, epoch.number, Step.READY))

    async def _do_step(self, state: state_machine.State) -> None:
        role, epoch = state.roles[self.name], self.epoch
        if role.step is Step.WAITING or role.step in state_machine.FINAL:
            await self._stand_down(role)
            self._send(Done(self.name, role.epoch, role.step))
            return
        assert epoch
        try:
            if event := await self._form(state, role, epoch):
                self._send(event)
        except StepFailed as failed:
            epoch.error = failed.error
            self._send(Alarm(self.name, role.epoch))

    async def _form(
        self, state: state_machine.State, role: state_machine.RoleState, epoch: Epoch
    ) -> Event | None:
        master, verification = None, None
        match role.step:
            case Step.PREPARING:
                await epoch.prepare(fresh=role.fresh or self._replaces_all)
            case Step.RENDEZVOUS:
                master = await epoch.rendezvous()
            case Step.VERIFYING:
                verification = await epoch.verify(measure=role.verified_on != role.roster)
            case Step.LAUNCHING if self.spec.command:
                master = await epoch.launch(state_machine.restarts(state))
            case Step.LAUNCHING:
                await epoch.enter()
            case Step.READY:
                await self._stand_by(epoch)
                return None
            case Step.INQUEST:
                if verdict := await epoch.inquest():
                    self._end(epoch, EpochEnd(verdict.failure, verdict.process_lost))
                    return Blamed(self.name, role.epoch, verdict.failure, verdict.charge)
                return Blamed(self.name, role.epoch, None)
        return Done(self.name, role.epoch, role.step, str(master or ""), verification)

    async def _stand_by(self, epoch: Epoch) -> None:
        for container in epoch.containers:
            self._inspect(container)
        if epoch.desired.standby and not self.spec.command:
            await asyncio.sleep(_STANDBY_DELAY_SECONDS)
            for container in epoch.containers:
                container.stock(self.spec.ranks_per_pod if self._replaces_all else 1)

    async def _stand_down(self, role: state_machine.RoleState) -> None:
        """Free the ranks of the epoch that is over, and if no other will follow, end them."""

        async def stand_down(container: ContainerActors) -> None:
            with contextlib.suppress(ActorCallError):
                await container.agent.end(role.epoch)
                if role.step is not Step.WAITING:
                    await container.release(leaving=role.epoch)
                elif self._replaces_all:
                    await container.vacate_all()
                    container.stock(self.spec.ranks_per_pod)

        present = [line.container for line in self.lines.values() if line.present]
        await asyncio.gather(*(stand_down(container) for container in present if container))


_EPOCH_IS_OVER = (Step.WAITING, *state_machine.FINAL)
