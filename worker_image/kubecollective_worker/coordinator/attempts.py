"""Records a role's epochs: when each began and ended, a job's steps, and the end of its log."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from kubecollective_worker.contracts import saved_logs, streams
from kubecollective_worker.contracts.progress import JobEnd, RankProgress
from kubecollective_worker.contracts.protocol import MAX_ATTEMPTS, AttemptReport, FailureReport
from kubecollective_worker.contracts.saved_logs import RankLog
from kubecollective_worker.coordinator.actor_runtime import ActorCallError
from kubecollective_worker.coordinator.container_actors import ContainerActors
from kubecollective_worker.coordinator.diagnosis import PodHealth
from kubecollective_worker.coordinator.epoch import Epoch
from kubecollective_worker.coordinator.step_work import first_of
from kubecollective_worker.host.critical_task import critical_task

#: How long the answer of a pod whose job has stopped is waited for.
_ANSWER_SECONDS = 1.0
_ANSWERING = (PodHealth.HEALTHY, PodHealth.DRAINING)


class Attempts:
    def __init__(self, changed: Callable[[], None]) -> None:
        #: The packed log of each attempt that has one, by epoch.
        self.logs: dict[int, bytes] = {}
        self._reports: dict[int, AttemptReport] = {}
        self._changed = changed
        #: By epoch, what waits for an ended job's last steps and output, and what ends that wait.
        self._collecting: dict[int, tuple[asyncio.Task[None], asyncio.Event]] = {}

    @property
    def reports(self) -> tuple[AttemptReport, ...]:
        return tuple(self._reports.values())

    @property
    def saved_step(self) -> int:
        """The last step at which any attempt saved."""
        return next((each.saved_step for each in reversed(self.reports) if each.saved_step), 0)

    def begin(self, epoch: int) -> None:
        self._reports[epoch] = AttemptReport(epoch, time.time())
        for old in list(self._reports)[:-MAX_ATTEMPTS]:
            del self._reports[old]
            self.logs.pop(old, None)

    def ready(self, epoch: int) -> None:
        self._update(epoch, ready=time.time())

    def record_steps(self, epoch: int, ranks: Iterable[RankProgress]) -> None:
        """Take a job's steps from the rank that is furthest."""
        counted = [rank.steps for rank in ranks if rank.steps]
        if counted and epoch in self._reports:
            furthest = max(counted, key=lambda steps: steps.step)
            saver = max(counted, key=lambda steps: steps.saved_step)
            self._update(
                epoch,
                from_step=furthest.resumed_at,
                to_step=furthest.step,
                first_step_began=furthest.began,
                last_step_ended=furthest.time,
                training_seconds=furthest.training_seconds,
                saved_step=saver.saved_step,
                saved_step_ended=saver.saved_time,
            )

    def end(self, epoch: Epoch, outcome: str, failure: FailureReport | None) -> None:
        self._update(epoch.number, ended=time.time(), outcome=outcome)
        if epoch.role.command and epoch.launched:
            self.record_steps(epoch.number, epoch.progress())
            give_up = asyncio.Event()
            task = critical_task(self._collect(epoch, failure, give_up))
            self._collecting[epoch.number] = (task, give_up)

    async def settle(self) -> None:
        """Complete the records of the ended attempts. Call it once their jobs have stopped."""
        if collecting := list(self._collecting.values()):
            tasks = [task for task, _ in collecting]
            await asyncio.wait(tasks, timeout=_ANSWER_SECONDS)
            for _, give_up in collecting:
                give_up.set()
            await asyncio.wait(tasks)

    async def _collect(
        self, epoch: Epoch, failure: FailureReport | None, give_up: asyncio.Event
    ) -> None:
        failed = _failed_rank(epoch, failure)
        wanted = saved_logs.wanted_bytes(len(epoch.rank_infos), failed)
        progress = {rank.rank: rank for rank in epoch.progress()}
        tails: dict[int, bytes] = {}

        async def ask(container: ContainerActors) -> None:
            with contextlib.suppress(ActorCallError):
                found: JobEnd = await container.agent.after_job(epoch.number, wanted)
                progress.update((rank.rank, rank) for rank in found.progress)
                tails.update(found.log_tails)

        async def until_no_answer_is_due() -> None:
            while any(c.health in _ANSWERING and not task.done() for c, task in asking.items()):
                await asyncio.wait(asking.values(), timeout=_ANSWER_SECONDS)

        reachable = (each for each in epoch.containers if each.health in _ANSWERING)
        asking = {container: asyncio.create_task(ask(container)) for container in reachable}
        await first_of(until_no_answer_is_due(), give_up.wait())
        for task in asking.values():
            task.cancel()
        self.record_steps(epoch.number, progress.values())
        if failure and failed is not None and failure.log_tail:
            tails.setdefault(failed, failure.log_tail.encode())  # Its pod may be gone.
        logs = [
            _rank_log(rank, epoch.member_of(rank)[0].name, tails[rank], most)
            for rank, most in wanted.items()
            if tails.get(rank)
        ]
        if report := self._reports.get(epoch.number):
            if logs:
                self.logs[epoch.number] = saved_logs.pack(logs)
            # A job that is told to stop may go on to the end of its step.
            ended = max(report.ended, min(report.last_step_ended, time.time()))
            self._update(epoch.number, ended=ended, has_log=bool(logs))
        del self._collecting[epoch.number]
        self._changed()

    def _update(self, epoch: int, **changes: object) -> None:
        self._reports[epoch] = replace(self._reports[epoch], **changes)  # type: ignore[arg-type]


def _failed_rank(epoch: Epoch, failure: FailureReport | None) -> int | None:
    """The rank that failed first, or else the first rank of the pod that did."""
    if failure is None or failure.rank is not None:
        return failure.rank if failure else None
    return next((pod.first_rank for pod, _ in epoch.members if pod.name == failure.pod), None)


def _rank_log(rank: int, pod: str, data: bytes, most: int) -> RankLog:
    lines = streams.Lines(most)
    text = b"".join(block for _, block in lines.add(data) + lines.finish())
    if len(data) >= most:  # Its first line is likely to be cut.
        whole_lines = b"".join(text.splitlines(keepends=True)[1:])
        text = b"(earlier output is left out)\n" + (whole_lines or text)
    return RankLog(rank, pod, text.decode(errors="replace"))
