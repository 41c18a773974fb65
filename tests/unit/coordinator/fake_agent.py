"""A scripted stand-in for a pod's agent, which asserts what the real one relies on."""

import asyncio
import contextlib
import math
from dataclasses import replace

from kubecollective_worker.agent.actor import BLOCKED_SECONDS, HEARTBEAT_SECONDS
from kubecollective_worker.contracts.calls import OutputChunk
from kubecollective_worker.contracts.errors import FormationError
from kubecollective_worker.contracts.heartbeat import Heartbeat, Join, RankExit, RankStack
from kubecollective_worker.contracts.progress import JobEnd
from kubecollective_worker.contracts.ranks import Address
from kubecollective_worker.rank.exit_fault import explain
from tests.unit.coordinator.fake_actors import (
    FakeJob,
    FakeProcess,
    FakeRank,
)
from tests.unit.coordinator.virtual_time import now


class FakeAgent(FakeProcess):
    concurrent = True

    def __init__(self, container, gpus, grace):
        super().__init__(container)
        self.gpus, self.grace = gpus, grace
        self._watched = {}
        self._heartbeat = Heartbeat()
        self._ended_epoch = 0
        self._lease_timer = None
        #: The arguments of the last call of `preload`.
        self.preloaded = None
        #: The pins that it has staged, and those in force.
        self.staged, self.packages = {()}, ()
        #: All that its snapshot store has been told, in order.
        self.store_settings, self.handed_over_to = [], ()

    def die(self, **how):
        for job in self._of_type(FakeJob):
            job.die()
        super().die(**how)

    async def heartbeat(self, after, lease=None):
        if lease:
            if self._lease_timer:
                self._lease_timer.cancel()
            left = lease.stop_at - self._clock()
            self._lease_timer = asyncio.get_running_loop().call_later(left, self._expire, lease)
        await self.runtime.until(lambda: self._current().serial != after, HEARTBEAT_SECONDS)
        stalls = [now() - p.stalled_since for p in self._watched.values() if p.stalled_since]
        joins = [now() - p.joining_since for p in self._watched.values() if p.joining_since]
        running = [process for process in self._watched.values() if process.alive]
        return replace(
            self._current(),
            clock=self._clock(),
            stalled_seconds=max(stalls, default=0.0),
            joining_seconds=max(joins, default=0.0),
            idle_seconds=min((now() - (p.idle_since or now()) for p in running), default=math.inf),
            progress=tuple(process.progress(rank) for rank, process in self._watched.items()),
            at_prompt=tuple(rank for rank, process in self._watched.items() if process.at_prompt),
        )

    async def watch(self, epoch, pids):
        if epoch > self._ended_epoch:
            own = {actor.pid: actor for actor in (h.actor for h in self.container.handles)}
            assert own.keys() >= set(pids.values()), "these processes are not in this container"
            self._begin(epoch, {rank: own[pid] for rank, pid in pids.items()})

    async def kill(self, pid):
        for rank, process in list(self._watched.items()):
            if process.pid == pid:
                del self._watched[rank]
                process.die()

    async def end(self, epoch, save=False):
        self._ended_epoch = max(self._ended_epoch, epoch)
        for process in self._of_type(FakeRank):
            process.ended_epoch = max(process.ended_epoch, epoch)
        self.runtime.notify()
        if self._heartbeat.epoch <= epoch:
            await self._stop_job(save)

    async def stop_ranks(self, epoch, save):
        await self.end(epoch, save)
        if self._heartbeat.epoch <= epoch:
            self._kill_actors()

    async def import_records(self):
        jobs = self._of_type(FakeJob)
        return [f"imports of {job.info.local_rank}" for job in jobs if job.alive and job.steps]

    async def preload(self, rank_infos, launch, records):
        self.preloaded = (rank_infos, launch, records)

    async def open_tunnel(self, ticket, info, master):
        raise AssertionError("a fake pod has no service to connect to")

    async def resolve_packages(self, requirements, prefer):
        pins = await self.runtime.index.resolve(self, requirements, prefer)
        self.staged.add(pins)
        return pins

    async def stage_packages(self, pins):
        if pins not in self.staged:
            await self.runtime.index.download(self, pins)
            self.staged.add(pins)

    async def give_up_packages(self, but):
        pass

    async def switch_packages(self, pins):
        assert pins in self.staged
        changed, self.packages = set(pins) ^ set(self.packages), pins
        return any(pin.startswith("numpy") for pin in changed)

    async def open_snapshot_store(self, host):
        self._heartbeat = replace(self._heartbeat, snapshot_store=Address(host, self.pid))

    async def configure_snapshots(self, settings):
        self.store_settings.append(settings)

    async def hand_over_snapshots(self):
        self.handed_over_to = self.store_settings[-1].successors if self.store_settings else ()

    async def set_grace(self, grace):
        self.grace = grace

    async def stop_preloading(self):
        pass

    async def flush_log(self):
        pass

    async def interrupt(self, call):
        for process in self._of_type(FakeRank):
            process.interrupted_call = call
        self.runtime.notify()

    async def ask(self, rank, request, seconds):
        process = self._watched.get(rank)
        if process and process.alive:
            with contextlib.suppress(asyncio.TimeoutError):
                return await asyncio.wait_for(process.answer_link_request(rank, *request), seconds)
        raise FormationError("LinkFailed", "it did not answer")

    async def sample(self, rank, seconds):
        await asyncio.sleep(seconds)
        return self._watched[rank].samples

    async def profile(self, rank, seconds, patience, most_bytes):
        await asyncio.sleep(seconds)
        return b"trace of rank %d" % rank

    async def after_job(self, epoch, log_bytes):
        jobs = [job for job in self._of_type(FakeJob) if job.info.epoch == epoch]
        await self.runtime.until(lambda: not any(job.alive for job in jobs))
        ranks = {job.info.rank: job for job in jobs}
        return JobEnd(
            tuple(job.progress(rank) for rank, job in ranks.items()),
            tuple((n, ranks[n].output[-most:]) for n, most in log_bytes.items() if n in ranks),
        )

    async def reserve_port(self, host):
        return Address(host, next(self.runtime.numbers))

    async def launch(self, rank_infos, launch):
        await self._stop_job(save=False)
        epoch = rank_infos[0].epoch
        if epoch > self._ended_epoch and not self.container.draining:
            assert self.container.live_actors == [self], "a rank actor still holds GPU memory"
            self._begin(epoch, {i.rank: FakeJob(self.container, i, launch) for i in rank_infos})
        return self._current()

    async def stacks(self):
        return [
            RankStack(
                rank,
                line=f"train.py:{rank}",
                waiting_in={"0": tuple(range(p.info.world_size))} if p.stalled_since else {},
                join=p.joining_since
                and Join(
                    "init_process_group", 1, range(p.info.world_size), now() - p.joining_since
                ),
                leaving=p.leaving,
            )
            for rank, p in self._watched.items()
        ]

    async def printed(self, wanted):
        return {
            rank: OutputChunk(offset, process.output[offset:])
            for rank, (call, offset) in wanted.items()
            if (process := self._watched.get(rank)) and process.call == call
        }

    def _begin(self, epoch, processes):
        self._watched = processes
        for process in processes.values():
            process.stalled_since = process.joining_since = None
        store = self._heartbeat.snapshot_store
        self._heartbeat = Heartbeat(self._heartbeat.serial + 1, epoch, snapshot_store=store)
        self.runtime.notify()

    def _of_type(self, kind):
        return [process for process in self._watched.values() if isinstance(process, kind)]

    def terminate_job(self, save):
        for job in self._of_type(FakeJob):
            grace = self.grace.to_save if save else self.grace.after_failure
            blocked = not save and now() - (job.stalled_since or now()) >= BLOCKED_SECONDS
            job.terminate(min(grace, self.grace.when_blocked) if blocked else grace)

    async def _stop_job(self, save):
        jobs = self._of_type(FakeJob)
        self.terminate_job(save)
        await self.runtime.until(lambda: not any(job.alive for job in jobs))

    def _clock(self):
        """Each node's clock has another zero."""
        return now() + self.container.node.started

    def _expire(self, lease):
        for job in self._of_type(FakeJob):
            job.terminate(lease.kill_at - lease.stop_at)
            job.die_after(lease.kill_at - lease.stop_at)
        if lease.covers_actors:
            self._kill_actors()

    def _kill_actors(self):
        for process in self._of_type(FakeRank):
            process.die(stopped_by_agent=True)

    def _current(self):
        exits = tuple(
            explain(RankExit(n, p.pid, **p.exit)) for n, p in self._watched.items() if p.exit
        )
        current = replace(self._heartbeat, exits=exits, draining=self.container.draining)
        if current != self._heartbeat:
            self._heartbeat = replace(current, serial=current.serial + 1)
        return self._heartbeat
