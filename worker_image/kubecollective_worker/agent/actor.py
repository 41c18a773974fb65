"""The agent of a worker pod: a Ray actor that watches the pod's ranks from outside.

A rank cannot vouch for itself. One that holds the GIL is silent but well, and one that is stopped
is never missed by Ray. The agent asks the kernel instead, and sends one heartbeat for all the
ranks of its pod. It also starts a job's processes, and copies all output to the pod's log.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kubecollective_worker.agent.rank_monitor import RankMonitor
from kubecollective_worker.contracts.calls import OutputChunk
from kubecollective_worker.contracts.errors import FormationError
from kubecollective_worker.contracts.heartbeat import Heartbeat, RankStack
from kubecollective_worker.contracts.ranks import Address, RankInfo
from kubecollective_worker.host import network, procfs, rundir
from kubecollective_worker.host.critical_task import critical_task
from kubecollective_worker.host.logs import Log
from kubecollective_worker.host.process import Process
from kubecollective_worker.rank import torchrun

HEARTBEAT_SECONDS = 1.0
#: A job that hears nothing from its coordinator for so long stops itself. That is before the
#: operator replaces a pod that is cut off, so two copies of a rank never write at once.
ORPHANED_SECONDS = 20.0
_TICK_SECONDS = 0.1
_DYING_POLLS = 2000
_LAST_WORDS = 1000


@dataclass(frozen=True)
class Launch:
    """One start of a job."""

    command: tuple[str, ...]
    master: Address
    run_id: str
    restarts: int
    max_restarts: int


class Agent:
    def __init__(self, grace_seconds: float) -> None:
        self._grace = grace_seconds
        self._watched: dict[int, RankMonitor] = {}
        self._news = Heartbeat()
        self._over = 0
        self._changed = asyncio.Event()
        self._halting = asyncio.Lock()
        self._heard = time.monotonic()
        self._port: socket.socket | None = None
        self._shutdown_delay = rundir.delay_shutdown()
        self._pod_log = os.open(
            os.environ.get("KUBECOLLECTIVE_POD_LOG", "/dev/stdout"), os.O_WRONLY | os.O_APPEND
        )
        self._tasks: list[asyncio.Task[None]] = []

    async def heartbeat(self, after: int) -> Heartbeat:
        """The pod's news, as soon as it differs from the one numbered `after`, or in a second."""
        if not self._tasks:
            self._tasks = [critical_task(self._tick()), critical_task(self._patrol())]
        self._heard = time.monotonic()
        self._check()
        if self._news.serial == after:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), HEARTBEAT_SECONDS)
        if not self._watched:
            return self._news
        first = self._watched[min(self._watched)]
        return replace(self._news, log_tail=first.log.tail()[-_LAST_WORDS:])

    async def attend(self, epoch: int, pids: Mapping[int, int]) -> None:
        """Watch these actors, by rank, in place of all that were watched before."""
        if epoch <= self._over:
            return
        for rank, watched in list(self._watched.items()):
            if pids.get(rank) != watched.pid:
                self._forget(rank)
        for rank, pid in pids.items():
            if rank not in self._watched:
                self._watch(RankMonitor(rank, pid, _log(f"{pid}.log", rank)))
            self._watched[rank].begin_epoch()
        self._publish(epoch=epoch, exits=(), stalled_seconds=0.0)

    async def kill(self, pid: int) -> None:
        """End a watched actor, even one that is stopped, and wait until its memory is free."""
        for rank, watched in list(self._watched.items()):
            if watched.pid == pid:
                if not watched.exit or watched.exit.frozen:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                self._forget(rank)
                for _ in range(_DYING_POLLS):
                    if procfs.gone(pid):
                        break
                    await asyncio.sleep(0.005)

    async def end(self, epoch: int) -> None:
        """End an epoch: free the actors that are blocked in it, and stop its job."""
        self._over = max(self._over, epoch)
        ranks = list(self._watched.values())
        await asyncio.gather(*(watched.ask("end", epoch) for watched in ranks if not watched.job))
        if self._news.epoch <= epoch:
            await self._halt()

    async def interrupt(self, call: int) -> None:
        await asyncio.gather(*(w.ask("interrupt", call) for w in list(self._watched.values())))

    async def ask(self, rank: int, question: Sequence[Any], seconds: float) -> Any:
        """Have a rank's probe do a step of a link."""
        watched = self._watched.get(rank)
        answer = await watched.ask(*question, seconds=seconds) if watched else None
        if answer is None or "error" in answer:
            raise FormationError("LinkFailed", answer["error"] if answer else "it did not answer")
        return answer["result"]

    async def reserve_port(self, host: str) -> Address:
        """Hold a new port for the store of the job's rank 0."""
        previous, self._port = self._port, network.bound_socket(host)
        if previous:
            previous.close()
        return Address(host, self._port.getsockname()[1])

    async def launch(self, rank_infos: Sequence[RankInfo], launch: Launch) -> Heartbeat:
        await self._halt()
        if rank_infos[0].epoch <= self._over or self._news.draining:
            return self._news
        await self.attend(rank_infos[0].epoch, {})
        for info in rank_infos:
            name = f"job-{info.local_rank}.log"
            environment = torchrun.environment(
                info, launch.master, launch.run_id, launch.restarts, launch.max_restarts
            )
            (rundir.path() / name).unlink(missing_ok=True)
            with (rundir.path() / name).open("ab") as output:
                job = Process(launch.command, environment, output=output)
            self._watch(RankMonitor(info.rank, job.pid, _log(name, info.rank), job))
        return self._news

    async def whereabouts(self) -> list[RankStack]:
        return await asyncio.gather(*(w.whereabouts() for w in list(self._watched.values())))

    async def printed(self, wanted: Mapping[int, tuple[int, int]]) -> dict[int, OutputChunk]:
        """For each rank, the output of a call from an offset on."""
        found = {}
        for rank, (call, offset) in wanted.items():
            watched = self._watched.get(rank)
            origin = await watched.call_origin(call) if watched else None
            if watched and origin is not None and self._watched.get(rank) is watched:
                found[rank] = watched.log.read(origin, offset)
        return found

    def _watch(self, watched: RankMonitor) -> None:
        self._watched[watched.rank] = watched
        try:
            handle = os.pidfd_open(watched.pid)
        except (OSError, AttributeError):
            return  # The next tick sees what this would have seen at once.
        loop = asyncio.get_running_loop()

        def ended() -> None:
            loop.remove_reader(handle)
            os.close(handle)
            self._check()

        loop.add_reader(handle, ended)

    def _forget(self, rank: int) -> None:
        watched = self._watched.pop(rank)
        self._copy(watched, final=True)
        watched.remove_logs()

    async def _halt(self) -> None:
        async with self._halting:
            await asyncio.gather(*(_stop(rank, self._grace) for rank in self._watched.values()))
            self._check()

    def _check(self) -> None:
        for watched in self._watched.values():
            watched.check()
            self._copy(watched, final=watched.exit is not None)
        exits = tuple(watched.exit for watched in self._watched.values() if watched.exit)
        draining = rundir.draining().exists()
        if (exits, draining) != (self._news.exits, self._news.draining):
            self._publish(exits=exits, draining=draining)

    def _copy(self, watched: RankMonitor, final: bool) -> None:
        lines = memoryview(watched.new_lines(final))
        while lines:
            lines = lines[os.write(self._pod_log, lines) :]

    def _publish(self, **changes: object) -> None:
        self._news = replace(self._news, serial=self._news.serial + 1, **changes)  # type: ignore[arg-type]
        self._changed.set()
        self._changed = asyncio.Event()

    async def _tick(self) -> None:
        while not self._news.draining:
            await asyncio.sleep(_TICK_SECONDS)
            self._check()
        await self._halt()
        await asyncio.sleep(2 * _TICK_SECONDS)  # Lets the last heartbeat leave the pod.
        self._shutdown_delay.close()

    async def _patrol(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            epoch, ranks = self._news.epoch, list(self._watched.values())
            stalls = await asyncio.gather(*(watched.stalled_seconds() for watched in ranks))
            if epoch == self._news.epoch:
                self._news = replace(self._news, stalled_seconds=max(stalls, default=0.0))
            if time.monotonic() - self._heard > ORPHANED_SECONDS:
                await self._halt()
            rundir.sweep()


def _log(name: str, rank: int) -> Log:
    return Log(rundir.path() / name, f"[rank {rank}] ")


async def _stop(rank: RankMonitor, grace: float) -> None:
    if rank.job and rank.job.wait(0) is None:
        rank.halted = True
        await asyncio.to_thread(rank.job.stop, grace)
