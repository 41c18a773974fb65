"""Does the work of one role's current step, and tells the state machine what happens."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

from kubecollective_worker import backends
from kubecollective_worker.contracts.calls import OutputChunk, RankOutcome
from kubecollective_worker.contracts.errors import RoleUnavailable
from kubecollective_worker.contracts.protocol import (
    NO_PROGRESS,
    Desired,
    DesiredRole,
    Step,
)
from kubecollective_worker.contracts.snapshots import Stop
from kubecollective_worker.coordinator import heap, state_machine, stopping
from kubecollective_worker.coordinator.actor_runtime import (
    ActorRuntime,
)
from kubecollective_worker.coordinator.container_actors import ContainerActors
from kubecollective_worker.coordinator.culling import Culling
from kubecollective_worker.coordinator.diagnosis import PodHealth, StepError
from kubecollective_worker.coordinator.epoch import Epoch
from kubecollective_worker.coordinator.fanout import NumberedCall
from kubecollective_worker.coordinator.packages import GroupPackages
from kubecollective_worker.coordinator.pod_monitor import PodMonitor
from kubecollective_worker.coordinator.pool import Pool
from kubecollective_worker.coordinator.rank_calls import RankCalls
from kubecollective_worker.coordinator.recoveries import Recoveries, RoleCauses, describe_resize
from kubecollective_worker.coordinator.snapshots import RoleSnapshots
from kubecollective_worker.coordinator.spare import Spare
from kubecollective_worker.coordinator.state_machine import (
    Diagnosed,
    Done,
    EpochBroken,
    Event,
    MembershipChanged,
    Reset,
)
from kubecollective_worker.coordinator.step_work import StepFailed, first_of
from kubecollective_worker.coordinator.training import RoleTraining
from kubecollective_worker.host.critical_task import critical_task
from kubecollective_worker.sequencing.delivery import deliver_each
from kubecollective_worker.sequencing.interface import Deliver, EpochEnd, Formation
from kubecollective_worker.sequencing.large_requests import shared_if_large

#: A standby imports torch only after the first calls of a new epoch have had the CPU.
_STANDBY_DELAY_SECONDS = 0.5
#: How often a role that chooses its members looks whether it is time to change them.
_CHOOSE_SECONDS = 0.25


class RoleRunner:
    """Forms a role's epochs on the pods of its pool. It is also the sequencer's `Ranks`."""

    def __init__(
        self,
        role: DesiredRole,
        runtime: ActorRuntime,
        send: Callable[[Event], None],
        recoveries: Recoveries,
        packages: GroupPackages,
    ) -> None:
        self.name = role.name
        self.spec = role
        self.pool = Pool(role, runtime, packages, self._on_heartbeat, self._on_spare)
        self.epoch: Epoch | None = None
        #: For each of the role's links, the last epoch that is over, and how to end the next.
        self.ended_links: dict[str, int] = {}
        self.abandon_link_callbacks: list[Callable[[], None]] = []
        #: Why the role is stopping, as the end of the error that its callers get.
        self.stop_reason = ""
        self._runtime, self._send, self._recoveries = runtime, send, recoveries
        self._culling = Culling(self.pool, recoveries)
        self._snapshots = RoleSnapshots(self.pool)
        #: Whether each epoch needs new processes for all ranks.
        self._replaces_all = not backends.named(role.backend).survives_abort
        self._causes = RoleCauses(role.name, recoveries, self._replaces_all)
        self.training = RoleTraining(lambda: send(state_machine.Tick()))  # for a new report
        self._state = state_machine.RoleState()
        self._unformed_links: set[str] = set()
        #: How the world that the job has made in this epoch differs from the role's, if it does.
        self.wrong_world = ""
        self._world_witness: ContainerActors | None = None
        self._choosing: asyncio.Task[None] | None = None
        #: Whether a call may be running, which a planned change of members waits for.
        self._in_call = False
        self._health_changes: dict[str, int] = {}
        self._work: asyncio.Task[None] | None = None
        self._step_changed = asyncio.Event()
        self._calls = 0
        #: Of `epoch`, once it is prepared.
        self._rank_calls: RankCalls | None = None

    @property
    def is_ready(self) -> bool:
        return self._state.step is Step.READY

    @property
    def finished(self) -> bool:
        return self._state.step in state_machine.FINAL

    def configure(self, desired: Desired, role: DesiredRole) -> None:
        before, self.spec = self.spec, role
        if self.epoch:
            self.epoch.desired = desired
        if role.replicas != before.replicas and not role.chooses_members:
            self._note_request("Resized", describe_resize(before.replicas, role.replicas))
        for monitor in self.pool.configure(desired, role, not (desired.stop or self.finished)):
            self._health_changes.pop(monitor.pod.uid, None)
            self._record_unhealthy(monitor)
        if role.chooses_members and not self._choosing:
            self._choosing = critical_task(self._choose_in_time())
        self._choose_members()

    def apply(self, state: state_machine.State) -> None:
        """If the role's step has changed, cancel the old step's work and start the new one's."""
        before, role = self._state, state.roles[self.name]
        self._state = role
        self._unformed_links = {n for n, link in state.links.items() if link.step is not Step.READY}
        if (role.step, role.epoch) == (before.step, before.epoch):
            return
        if self._work:
            self._work.cancel()
        if role.step is Step.STOPPING:
            self._snapshots.end()
        if self.epoch and (role.epoch != before.epoch or role.step in _EPOCH_IS_OVER):
            self._end(self.epoch, EpochEnd(None, state_lost=role.replace_processes))
            if self._rank_calls:
                self._rank_calls.close()
        if role.epoch != before.epoch:
            self._rank_calls, self.wrong_world = None, ""
            self.training.attempts.begin(role.epoch)
            assert state.desired
            broken = partial(self._send, EpochBroken(self.name, role.epoch))
            epoch = Epoch(role.epoch, state.desired, self.spec, self.pool.members(), broken)
            self._causes.epoch_began(self.epoch, epoch)
            self.pool.begin(epoch)
            self.epoch = epoch
        if self.finished:
            self.pool.tend_spares(wanted=False)
        if role.step is Step.READY:
            self.training.attempts.ready(role.epoch)
        self._work = critical_task(self._do_step(state))
        self._step_changed.set()
        self._step_changed = asyncio.Event()

    async def ready(self) -> Epoch:
        while self._state.step is not Step.READY:
            if self._state.step in state_machine.FINAL:
                failure = self._state.failure
                why = f": {failure.message}" if failure else self.stop_reason
                raise RoleUnavailable(f"role {self.name} is {self._state.step.value.lower()}{why}")
            await self._step_changed.wait()
        assert self.epoch
        return self.epoch

    async def formed(self) -> Formation:
        self.calls_ended()
        epoch = await self.ready()
        self._in_call = True
        size, causes = len(epoch.rank_infos), (self._causes.cause, self._causes.state_cause)
        return Formation(epoch.number, size, epoch.state_epoch, *causes, epoch.keeping)

    def calls_ended(self) -> None:
        """No call runs now, so this is the time for a planned change of members."""
        self._in_call = False
        if self.spec.chooses_members:
            self._make_planned_change()

    def execute(
        self, epoch: int, ranks: Sequence[int], request: Any, deliver: Deliver
    ) -> Sequence[asyncio.Future[Any]]:
        rank_calls = self._current(epoch)
        if rank_calls is None:
            return deliver_each({r: asyncio.sleep(0, RankOutcome(None)) for r in ranks}, deliver)
        self._calls += 1
        request = shared_if_large(request, self._runtime.share)
        call = NumberedCall(epoch, self._calls, request, self.ended_links)
        return rank_calls.execute(ranks, call, deliver)

    async def printed(
        self, epoch: int, offsets: Mapping[int, int | None]
    ) -> Mapping[int, OutputChunk]:
        rank_calls = self._current(epoch)
        return await rank_calls.printed(offsets) if rank_calls else {}

    async def collectives_begun(self, epoch: int, rank: int) -> Mapping[str, int]:
        if not (self.epoch and self._current(epoch)):
            return {}
        agent = self.epoch.member_of(rank)[1].agent
        return dict(await agent.ask(rank, ("collectives_begun",), 1))

    def ended(self, epoch: int) -> Awaitable[EpochEnd]:
        if self.epoch and self.epoch.number == epoch:
            return asyncio.shield(self.epoch.ending)
        return asyncio.sleep(0, EpochEnd(None, state_lost=False, cause=self._causes.cause))

    def interrupt(self, epoch: int) -> None:
        if rank_calls := self._current(epoch):
            rank_calls.interrupt(self._calls)
            self.abandon_links()

    def abandon(self, epoch: int, cause: str = "") -> None:
        if self._current(epoch):
            self._causes.abandoned(cause)
        self._send(EpochBroken(self.name, epoch))

    def reset(self) -> None:
        """Form again, with new processes."""
        self._note_request("Reset", "a user asked for a reset")
        if not self.spec.command:
            self._snapshots.forget()
        self._send(Reset(self.name))

    def restart_after_stall(self) -> None:
        """Start the job again, beside another role's that has failed for their common stall."""
        self._note_request(NO_PROGRESS, "no role of the job makes progress")
        self._snapshots.stop(Stop.TOO_LATE)
        self._send(Reset(self.name))

    def fail(self, epoch: Epoch, error: StepError) -> None:
        epoch.note(error)
        self._send(EpochBroken(self.name, epoch.number))

    def abandon_links(self) -> None:
        for abandon in self.abandon_link_callbacks:
            abandon()

    def _current(self, epoch: int) -> RankCalls | None:
        return self._rank_calls if self.epoch and self.epoch.number == epoch else None

    def _note_request(self, reason: str, clause: str) -> None:
        if self.epoch and self._state.step not in state_machine.FINAL:
            self._causes.requested(reason, clause)

    def _end(self, epoch: Epoch, ending: EpochEnd) -> None:
        if epoch.ending.done():
            return
        failure, step = ending.failure, self._state.step
        if step in state_machine.FINAL:
            cause = f"role {self.name} is {step.value.lower()}"
        else:
            self._causes.epoch_ended(epoch, failure)
            cause = self._causes.cause
        requested = self._state.replace_processes or self._causes.is_requested
        on_purpose = failure.reason == "PodDeleted" if failure else requested
        if on_purpose:
            self._snapshots.stop(Stop.SNAPSHOT)
        if self.spec.command and on_purpose:
            # This arrives before any other `end`, and so sets the job's grace period.
            for container in epoch.containers:
                container.agent.end(epoch.number, True)
        outcome = (
            failure.reason if failure else "Succeeded" if step is Step.SUCCEEDED else "Stopped"
        )
        self.training.epoch_ended(epoch, outcome, failure)
        lost = ending.state_lost or self._replaces_all
        may_keep = epoch.keeping.possible and not (requested or step in state_machine.FINAL)
        epoch.ending.set_result(EpochEnd(failure, lost, cause, may_keep))

    def _choose_members(self, may_grow: bool = False, why: tuple[str, str] | None = None) -> None:
        """Tell the state machine the members. `why` has a planned change's reason and clause."""
        pool, chooses = self.pool, self.spec.chooses_members
        old_size = len(pool.membership.pods)
        pool.choose(may_grow)
        pool.tend_spares(wanted=chooses and not self.finished)
        digest, size = pool.digest(), len(pool.membership.pods)
        planned = chooses and digest != self._state.membership and self._is_intact()
        if planned:
            resized = ("Resized", describe_resize(old_size, size))
            default = resized if size != old_size else ("PodsChanged", "its pods have changed")
            self._note_request(*(why or default))
        self._send(MembershipChanged(self.name, digest, planned, chooses and pool.is_checked()))
        self._snapshots.update()

    def _is_intact(self) -> bool:
        """Whether an epoch is live, and none of its pods has failed."""
        if not self.epoch or self._state.step not in state_machine.LIVE:
            return False
        uids = tuple(pod.uid for pod, _ in self.epoch.members)
        return self.pool.are_healthy(uids) and self.epoch.unhealthy.keys().isdisjoint(uids)

    async def _choose_in_time(self) -> None:
        while not self.finished:
            await asyncio.sleep(_CHOOSE_SECONDS)
            self._make_planned_change()

    def _make_planned_change(self) -> None:
        """Shrink or grow if it is time to, or swap a straggler out."""
        epoch = self.epoch
        if not self.pool.membership.complete:
            if self.pool.membership.waiting_since is not None:
                self._choose_members()
        elif epoch and self.is_ready and not self._in_call:
            if any(epoch.exits(container) for container in epoch.containers):
                return  # The job is ending.
            if clause := self._culling.replace_straggler(epoch, self.training.straggler):
                self._choose_members(why=("StragglerReplaced", clause))
            elif self.pool.could_grow():
                self._choose_members(may_grow=True)

    def _record_unhealthy(self, monitor: PodMonitor) -> None:
        health = monitor.container.health if monitor.container else None
        if self.epoch and health and health is not PodHealth.HEALTHY:
            self.epoch.unhealthy.setdefault(monitor.pod.uid, health)

    def _on_heartbeat(self, monitor: PodMonitor) -> None:
        if self.pool.monitors.get(monitor.pod.uid) is not monitor:
            return
        if self._health_changes.get(monitor.pod.uid) != monitor.health_changes or monitor.abandoned:
            self._health_changes[monitor.pod.uid] = monitor.health_changes
            self._record_unhealthy(monitor)
            self._choose_members()
        if monitor.container:
            self._snapshots.on_heartbeat(monitor.container)
        is_spare = monitor.pod.uid in self.pool.spares
        if monitor.container and self._state.step in state_machine.LIVE and not is_spare:
            self._check_ranks(monitor.container)

    def _on_spare(self, spare: Spare) -> None:
        if spare.trouble:
            pod = spare.monitor.pod
            message = f"Pod {pod.name} on node {pod.node} has failed its check: {spare.trouble}"
            self._recoveries.add(self.name, "SpareFailed", message)
        self._choose_members()

    def _check_ranks(self, container: ContainerActors) -> None:
        """Report a failed or hung rank, or a job's success, from the latest heartbeat."""
        epoch = self.epoch
        assert epoch
        exits = epoch.exits(container)
        if self.spec.command and self._state.step is Step.LAUNCHING:
            return  # The verifying processes are ending on purpose. READY looks again.
        if self.spec.command:
            self._record_world(container)
        if any(exit.code != 0 or exit.stopped_by_agent for exit in exits) or epoch.hung(container):
            self._send(EpochBroken(self.name, epoch.number))
        elif len(exits) == self.spec.ranks_per_pod and epoch.succeeded():
            self._send(Done(self.name, epoch.number, Step.READY))

    def _record_world(self, container: ContainerActors) -> None:
        """Keep what the first pod to find a wrong world says, until that pod says otherwise."""
        said = container.heartbeat.wrong_world
        if said != self.wrong_world and (not self.wrong_world or container is self._world_witness):
            self.wrong_world, self._world_witness = said, container
            self._send(state_machine.Tick())  # for a new report

    async def _do_step(self, state: state_machine.State) -> None:
        role, epoch = state.roles[self.name], self.epoch
        if role.step is Step.WAITING or role.step in state_machine.FINAL:
            if role.step is Step.STOPPING:
                await stopping.stop_job(self.pool, self.spec)
            await stopping.unblock_ranks(self.pool, self.spec, role, self._replaces_all)
            if role.step is not Step.WAITING:
                await self.training.attempts.settle()
            self._send(Done(self.name, role.epoch, role.step))
            return
        assert epoch
        try:
            if event := await self._form(state, role, epoch):
                self._send(event)
        except StepFailed as failed:
            epoch.error = failed.error
            self._send(EpochBroken(self.name, role.epoch))

    async def _form(
        self, state: state_machine.State, role: state_machine.RoleState, epoch: Epoch
    ) -> Event | None:
        master, verification = None, None
        match role.step:
            case Step.PREPARING:
                await self.pool.install_packages(epoch)
                await epoch.prepare(replace_processes=role.replace_processes or self._replaces_all)
                if not self.spec.command:
                    self._causes.prepared(epoch)
                    self._rank_calls = RankCalls(
                        self._runtime,
                        epoch,
                        partial(self.fail, epoch),
                        partial(self.abandon, epoch.number),
                    )
            case Step.RENDEZVOUS:
                master = await epoch.rendezvous()
            case Step.VERIFYING:
                new_pods = role.verified_on != role.membership
                verification = await epoch.verify(measure=new_pods, earlier=role.verification)
            case Step.LAUNCHING if self.spec.command:
                await epoch.clear()
                await self.pool.until_others_stop()
                await self.training.attempts.settle()
                saved_step = self.training.attempts.saved_step or self.spec.saved_step
                await self._snapshots.begin(epoch)
                async with self.pool.same_packages(epoch):
                    master = await epoch.launch(state_machine.restarts(state), saved_step)
            case Step.LAUNCHING:
                await self.pool.until_others_stop()
                await self._snapshots.begin(epoch)
                await epoch.enter(lambda: self._unformed_links)
            case Step.READY:
                await first_of(self._while_ready(epoch), self.training.follow(epoch))
            case Step.DIAGNOSING:
                return await self._diagnose(epoch)
        return Done(self.name, role.epoch, role.step, str(master or ""), verification)

    async def _diagnose(self, epoch: Epoch) -> Diagnosed:
        found = await epoch.diagnose()
        stepped = bool(self.spec.command) and any(rank.steps for rank in epoch.progress())
        if not found:
            return Diagnosed(self.name, epoch.number, None, stepped=stepped)
        self._end(epoch, EpochEnd(found.failure, found.process_lost))
        if self.spec.chooses_members:
            await self._culling.after_failure(epoch, found.failure)
            self._choose_members()
        return Diagnosed(self.name, epoch.number, found.failure, found.counts_as_restart, stepped)

    async def _while_ready(self, epoch: Epoch) -> None:
        for container in epoch.containers:
            self._check_ranks(container)
        if epoch.desired.standby and not self.spec.command:
            await asyncio.sleep(_STANDBY_DELAY_SECONDS)
            for container in epoch.containers:
                container.start_standbys(self.spec.ranks_per_pod if self._replaces_all else 1)
        heap.settle(len(epoch.rank_infos))
        await epoch.watch_joins()


_EPOCH_IS_OVER = (Step.WAITING, *state_machine.FINAL)
