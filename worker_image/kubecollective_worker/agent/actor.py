"""The agent of a worker pod: a Ray actor that watches the pod's ranks from outside.

A rank cannot report its own health. One that holds the GIL is silent but well, and Ray never
notices one that a signal has stopped. The agent asks the kernel instead, and sends one heartbeat
for all the ranks of its pod. It also starts a job's processes, and copies all output to the pod's
log.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf

from kubecollective_worker.agent.job_starter import JobStarter, Launch
from kubecollective_worker.agent.leftovers import DYING_SECONDS, Leftovers, until_gone
from kubecollective_worker.agent.packages.pod import PodPackages
from kubecollective_worker.agent.pod_log import PodLog
from kubecollective_worker.agent.rank_monitor import RankMonitor
from kubecollective_worker.agent.rank_requests import RankRequests
from kubecollective_worker.agent.snapshots import PodSnapshots
from kubecollective_worker.contracts.errors import FormationError
from kubecollective_worker.contracts.heartbeat import Heartbeat
from kubecollective_worker.contracts.lease import SHORTEST, Lease
from kubecollective_worker.contracts.progress import (
    JobEnd,
)
from kubecollective_worker.contracts.ranks import Address, RankInfo
from kubecollective_worker.contracts.saved_logs import attempt_heading
from kubecollective_worker.contracts.snapshots import StoreSettings
from kubecollective_worker.host import network, prompt_sockets, rundir, world_notes
from kubecollective_worker.host.critical_task import critical_task
from kubecollective_worker.host.logs import Log
from kubecollective_worker.rank.preload.starter import ImportRecord

HEARTBEAT_SECONDS = 1.0
#: A rank that has waited so long in one collective is taken to be blocked in it.
BLOCKED_SECONDS = 2.0
_TICK_SECONDS = 0.1
_LOG_TAIL_CHARACTERS = 1000


@dataclass(frozen=True)
class GracePeriods:
    """The seconds from SIGTERM to SIGKILL that a job gets."""

    after_failure: float
    #: When it is stopped on purpose, as in a preemption.
    to_save: float
    #: The most that a rank gets after a failure, if it is blocked in a collective.
    when_blocked: float = inf


class Agent(RankRequests):
    def __init__(self, grace: GracePeriods) -> None:
        super().__init__()
        self._grace = grace
        self._leftovers = Leftovers()
        self._starter = JobStarter()
        self._packages = PodPackages()
        self._heartbeat = Heartbeat()
        self._ended_epoch = 0
        self._changed = asyncio.Event()
        #: No grant in answer to a heartbeat ends sooner than this.
        self._lease = SHORTEST.from_time(time.monotonic())
        self._port: socket.socket | None = None
        self._shutdown_delay = rundir.delay_shutdown()
        self._pod_log = PodLog()
        self._snapshots: PodSnapshots | None = None
        #: The ranks whose SIGTERM waits for their last snapshot, and since when.
        self._saving: tuple[list[RankMonitor], float] | None = None
        self._tasks: list[asyncio.Task[None]] = []

    async def heartbeat(self, after: int, lease: Lease | None = None) -> Heartbeat:
        """Long poll: return the pod's state when its serial differs from `after`, or in 1 s.

        With an `after` of -1 it returns at once. A `lease` takes the place of the last one.
        """
        if not self._tasks:
            self._tasks = [
                critical_task(self._check_until_drained()),
                critical_task(self._check_stalls()),
                critical_task(self._pod_log.copy()),
            ]
        self._check_ranks()
        if lease:
            self._lease = lease
            self._renew_leases()
        if self._heartbeat.serial == after:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), HEARTBEAT_SECONDS)
        if not self._monitors:
            return replace(self._heartbeat, clock=time.monotonic())
        first = self._monitors[min(self._monitors)]
        return replace(
            self._heartbeat,
            clock=time.monotonic(),
            log_tail=first.log.tail()[-_LOG_TAIL_CHARACTERS:],
            progress=tuple(monitor.progress() for monitor in self._monitors.values()),
        )

    async def watch(self, epoch: int, pids: Mapping[int, int]) -> None:
        """Watch these actors, by rank, in place of all that were watched before."""
        if epoch <= self._ended_epoch:
            return
        for rank, monitor in list(self._monitors.items()):
            if pids.get(rank) != monitor.pid:
                self._remove_monitor(rank)
        for rank, pid in pids.items():
            if rank not in self._monitors:
                rundir.forget_rank(rank)
                self._add_monitor(RankMonitor(rank, pid, _log(f"{pid}.log", rank)))
            self._monitors[rank].begin_epoch()
        self._leftovers.record(pids.values())
        self._publish(
            epoch=epoch,
            exits=(),
            stalled_seconds=0.0,
            joining_seconds=0.0,
            idle_seconds=0.0,
            wrong_world="",
        )

    async def kill(self, pid: int) -> None:
        """End a watched actor and all that it started, and wait until their memory is free."""
        for rank, monitor in list(self._monitors.items()):
            if monitor.pid == pid:
                self._leftovers.add(pid)
                self._remove_monitor(rank)
        await self._leftovers.clear()

    async def end(self, epoch: int, save: bool = False) -> None:
        """End an epoch: unblock the actors that are blocked in it, and stop its job.

        Returns once no process of that job, or of an earlier agent, is left in the container. With
        `save` the job gets its longer grace period, unless it has already been told to stop.
        """
        self._ended_epoch = max(self._ended_epoch, epoch)
        if self._heartbeat.epoch <= epoch:
            await self._stop_job(save)
        ranks = list(self._monitors.values())
        await asyncio.gather(*(monitor.ask("end", epoch) for monitor in ranks if not monitor.job))
        await self._leftovers.clear()

    async def stop_ranks(self, epoch: int, save: bool) -> None:
        """As `end`, in a pod that leaves the world, and so keeps no actor of that epoch either."""
        await self.end(epoch, save)
        if self._heartbeat.epoch <= epoch:
            self._kill_actors()
            await self._leftovers.clear()

    async def set_grace(self, grace: GracePeriods) -> None:
        self._grace = grace

    async def flush_log(self) -> None:
        """Give the pod's log a few seconds to get the rest of the ranks' output."""
        await self._pod_log.flush()

    async def after_job(self, epoch: int, log_bytes: Mapping[int, int]) -> JobEnd:
        """Wait until an epoch's job has stopped. `log_bytes` says how much of whose log to read."""

        def monitors() -> list[RankMonitor]:
            return list(self._monitors.values()) if self._heartbeat.epoch == epoch else []

        await until_gone(
            lambda: [m.pid for m in monitors() if m.job and m.job.wait(0) is None], inf
        )
        ended = [monitor for monitor in monitors() if monitor.job]
        return JobEnd(
            tuple(monitor.progress() for monitor in ended),
            tuple(
                (m.rank, m.log.last_bytes(log_bytes[m.rank])) for m in ended if m.rank in log_bytes
            ),
        )

    async def reserve_port(self, host: str) -> Address:
        """Hold a new port for the store of the job's rank 0."""
        previous, self._port = self._port, network.bound_socket(host)
        if previous:
            previous.close()
        return Address(host, self._port.getsockname()[1])

    async def launch(self, rank_infos: Sequence[RankInfo], launch: Launch) -> Heartbeat:
        """Start the job's command for each of the pod's ranks."""
        await self._stop_job(save=False)
        await self._leftovers.clear()
        if rank_infos[0].epoch <= self._ended_epoch or self._heartbeat.draining:
            return self._heartbeat
        if time.monotonic() > self._lease.stop_at:  # Its ranks may be another pod's by now.
            raise FormationError("RendezvousFailed", "the order to start came after its lease")
        await self.watch(rank_infos[0].epoch, {})
        for info in rank_infos:
            name = _job_log(info)
            job = self._starter.start(info, launch, rundir.path() / name)
            heading = "" if info.local_rank else attempt_heading(info.epoch)
            self._add_monitor(RankMonitor(info.rank, job.pid, _log(name, info.rank), job), heading)
        self._renew_leases()
        return self._heartbeat

    async def import_records(self) -> list[ImportRecord]:
        """What each of the pod's ranks has imported. Empty until all have a process that waits."""
        return self._starter.import_records()

    async def preload(
        self, rank_infos: Sequence[RankInfo], launch: Launch, records: Sequence[ImportRecord]
    ) -> None:
        """In a spare: have processes wait with the imports of the pod that has these ranks."""
        if self._heartbeat.epoch <= self._ended_epoch:
            for info, record in zip(rank_infos, records, strict=True):
                self._starter.preload(info, launch, rundir.path() / _job_log(info), record)

    async def stop_preloading(self) -> None:
        """Free the memory of the processes that wait, since no attempt will follow."""
        self._starter.stop_preloading()

    async def resolve_packages(
        self, requirements: Sequence[str], prefer: Sequence[str]
    ) -> tuple[str, ...]:
        return await self._packages.resolve(requirements, prefer)

    async def stage_packages(self, pins: Sequence[str]) -> None:
        await self._packages.stage(pins)

    async def give_up_packages(self, but: Sequence[str]) -> None:
        await self._packages.give_up(but)

    async def switch_packages(self, pins: Sequence[str]) -> bool:
        return self._packages.switch(pins)

    async def open_snapshot_store(self, host: str) -> None:
        self._snapshots = PodSnapshots(host)
        self._publish(snapshot_store=self._snapshots.store.address)

    async def configure_snapshots(self, settings: StoreSettings) -> None:
        assert self._snapshots
        await self._snapshots.configure(settings)

    async def hand_over_snapshots(self) -> None:
        if self._snapshots:
            await self._snapshots.hand_over()

    def _add_monitor(self, monitor: RankMonitor, heading: str = "") -> None:
        self._monitors[monitor.rank] = monitor
        self._pod_log.follow(monitor.log, heading=heading)
        if monitor.trace:
            self._pod_log.follow(monitor.trace, containing=b" NCCL WARN ")
        try:
            handle = os.pidfd_open(monitor.pid)
        except (OSError, AttributeError):
            return  # The next tick sees what this would have seen at once.
        loop = asyncio.get_running_loop()

        def ended() -> None:
            loop.remove_reader(handle)
            os.close(handle)
            self._check_ranks()

        loop.add_reader(handle, ended)

    def _remove_monitor(self, rank: int) -> None:
        monitor = self._monitors.pop(rank)
        for log in filter(None, (monitor.log, monitor.trace)):
            self._pod_log.release(log)

    def _renew_leases(self) -> None:
        for monitor in self._monitors.values():
            if monitor.job:
                monitor.job.lease(self._lease.kill_at)

    async def _stop_job(self, save: bool) -> None:
        jobs = [monitor.job for monitor in self._monitors.values() if monitor.job]
        self._check_ranks()
        if save:
            self._stop_on_purpose()
        else:
            self._terminate_job(self._grace.after_failure, self._grace.when_blocked)

        def running() -> list[int]:
            self._terminate_once_saved()
            return [job.pid for job in jobs if job.wait(0) is None]

        longest = max(self._grace.to_save, self._grace.after_failure)
        await until_gone(running, longest + DYING_SECONDS)
        self._check_ranks()

    def _mark_as_stopped(self) -> list[RankMonitor]:
        """Returns the job's ranks that were running undisturbed until now."""
        running = (m for m in self._monitors.values() if m.job and (not m.exit or m.exit.frozen))
        for monitor in (marked := [m for m in running if not m.stopped_by_agent]):
            monitor.stopped_by_agent = True
        return marked

    def _terminate_job(self, grace: float, when_blocked: float = inf) -> None:
        for monitor in self._mark_as_stopped():
            blocked = monitor.waiting_seconds >= BLOCKED_SECONDS
            monitor.terminate(min(grace, when_blocked) if blocked else grace)

    def _stop_on_purpose(self) -> None:
        if ranks := self._mark_as_stopped():
            self._saving = (ranks, time.monotonic())
        self._terminate_once_saved()

    def _terminate_once_saved(self) -> None:
        if not self._saving:
            return
        (ranks, since), seconds = self._saving, self._grace.to_save
        waited, numbers = time.monotonic() - since, [monitor.rank for monitor in ranks]
        too_late = self._heartbeat.exits or time.monotonic() > self._lease.stop_at
        snapshots = None if too_late else self._snapshots
        if not (snapshots and snapshots.delays_sigterm(numbers, waited, seconds)):
            self._saving = None
            for monitor in ranks:
                monitor.terminate(max(seconds - waited, 0))

    def _kill_actors(self) -> None:
        for monitor in self._monitors.values():
            if not (monitor.job or monitor.stopped_by_agent):
                monitor.stopped_by_agent = True
                self._leftovers.add(monitor.pid)

    def _check_ranks(self) -> None:
        # This comes first, so that a job whose lease has run out is not taken for failed.
        if time.monotonic() > self._lease.stop_at:
            self._terminate_job(self._lease.kill_at - self._lease.stop_at)
            if self._lease.covers_actors:
                self._kill_actors()
                self._leftovers.kill()
        for monitor in self._monitors.values():
            monitor.check()
            if monitor.exit:
                self._pod_log.end(monitor.log)
        if draining := rundir.draining().exists():
            self._stop_on_purpose()
        self._pod_log.limit_backlog()
        exits = tuple(monitor.exit for monitor in self._monitors.values() if monitor.exit)
        if (exits, draining) != (self._heartbeat.exits, self._heartbeat.draining):
            self._publish(exits=exits, draining=draining, wrong_world=self._wrong_world())
        if (at_prompt := prompt_sockets.waiting_ranks()) != self._heartbeat.at_prompt:
            self._publish(at_prompt=at_prompt)

    def _job_runs(self) -> bool:
        ranks = self._monitors.values()
        return bool(ranks) and all(m.job and not (m.exit or m.stopped_by_agent) for m in ranks)

    def _has_stepped(self) -> bool:
        return any(monitor.progress().steps for monitor in self._monitors.values())

    def _wrong_world(self) -> str:
        jobs = (rank for rank, monitor in self._monitors.items() if monitor.job)
        return next(filter(None, map(world_notes.wrong_world, jobs)), "")

    def _publish(self, **changes: object) -> None:
        self._heartbeat = replace(self._heartbeat, serial=self._heartbeat.serial + 1, **changes)  # type: ignore[arg-type]
        self._changed.set()
        self._changed = asyncio.Event()

    async def _check_until_drained(self) -> None:
        while not self._heartbeat.draining:
            await asyncio.sleep(_TICK_SECONDS)
            self._check_ranks()
        with contextlib.suppress(FormationError):
            await self._stop_job(save=True)
        if self._snapshots:
            await self._snapshots.before_shutdown()
        await self._pod_log.flush()
        await asyncio.sleep(2 * _TICK_SECONDS)  # Lets the last heartbeat leave the pod.
        self._shutdown_delay.close()

    async def _check_stalls(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            epoch, ranks = self._heartbeat.epoch, list(self._monitors.values())
            stalls = await asyncio.gather(*(monitor.stalled_seconds() for monitor in ranks))
            if epoch == self._heartbeat.epoch:
                self._heartbeat = replace(
                    self._heartbeat,
                    stalled_seconds=max(stalls, default=0.0),
                    joining_seconds=max(
                        (monitor.joining_seconds for monitor in ranks), default=0.0
                    ),
                    idle_seconds=min((m.idle_seconds() for m in ranks if not m.exit), default=inf),
                )
            if self._job_runs():
                self._starter.while_running(self._has_stepped)
            if (wrong_world := self._wrong_world()) != self._heartbeat.wrong_world:
                self._publish(wrong_world=wrong_world)
            rundir.sweep()


def _job_log(info: RankInfo) -> str:
    return f"job-{info.local_rank}.log"


def _log(name: str, rank: int) -> Log:
    return Log(rundir.path() / name, f"[rank {rank}] ")
