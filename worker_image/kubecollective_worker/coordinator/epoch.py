"""Runs the steps of one epoch's formation, and its diagnosis, on a fixed set of containers."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Sequence, Set
from dataclasses import replace
from typing import NoReturn, TypeVar

from kubecollective_worker.agent.job_starter import Launch
from kubecollective_worker.contracts.calls import Keeping
from kubecollective_worker.contracts.heartbeat import Fault, Heartbeat, RankExit, RankStack
from kubecollective_worker.contracts.progress import RankProgress
from kubecollective_worker.contracts.protocol import (
    SLOW_FABRIC,
    WRONG_VALUES,
    Desired,
    DesiredPod,
    DesiredRole,
    VerificationReport,
)
from kubecollective_worker.contracts.ranks import Address, RankInfo
from kubecollective_worker.coordinator import deadlines, diagnosis
from kubecollective_worker.coordinator.actor_runtime import ActorCallError, RankHandle
from kubecollective_worker.coordinator.container_actors import ContainerActors, RankProcess
from kubecollective_worker.coordinator.diagnosis import PodHealth, StepError
from kubecollective_worker.coordinator.step_work import (
    StepFailed,
    discard,
    first_of,
    gather_by_rank,
)
from kubecollective_worker.fabric.findings import SlowNode
from kubecollective_worker.host.devices import first_gpu
from kubecollective_worker.sequencing.interface import EpochEnd

T = TypeVar("T")

#: How long a diagnosis that has only peer errors waits for the cause to show itself.
CAUSE_TIMEOUT_SECONDS = 3.0
#: How much longer it waits for the exit code of a script that has left its process groups.
LEAVING_SECONDS = 30.0
#: torch's own timeout comes this much later than ours, because its error names no rank.
_TORCH_MARGIN_SECONDS = 60
_EVIDENCE_POLL_SECONDS = 0.005
#: A slow link is what a survey looks for, so its timeout is this many times a rendezvous's.
_SURVEY_TIMEOUT_FACTOR = 10


def rank_infos(
    epoch: int, role: DesiredRole, containers: Sequence[ContainerActors]
) -> list[RankInfo]:
    """The ranks of a world on these containers, in this order."""
    return [
        RankInfo(
            role=role.name,
            backend=role.backend,
            epoch=epoch,
            rank=index * role.ranks_per_pod + local_rank,
            world_size=len(containers) * role.ranks_per_pod,
            local_rank=local_rank,
            local_world_size=role.ranks_per_pod,
            pod_index=index,
            pod_count=len(containers),
            host=container.node.host,
            gpu=first_gpu(local_rank, role.ranks_per_pod, role.gpus_per_pod),
            gpu_count=max(1, role.gpus_per_pod // role.ranks_per_pod),
            preload=role.preload,
        )
        for index, container in enumerate(containers)
        for local_rank in range(role.ranks_per_pod)
    ]


class Epoch:
    """One formation of a role: its ranks, the steps that form it, and its diagnosis."""

    def __init__(
        self,
        number: int,
        desired: Desired,
        role: DesiredRole,
        members: Sequence[tuple[DesiredPod, ContainerActors]],
        on_wrong_values: Callable[[], None],
    ) -> None:
        """`members` are in the order of their ranks."""
        self.number, self.desired, self.role, self.members = number, desired, role, members
        self.containers = [container for _, container in self.members]
        self.rank_infos = rank_infos(number, role, self.containers)
        self.ending: asyncio.Future[EpochEnd] = asyncio.get_running_loop().create_future()
        self.error: StepError | None = None
        #: Each rank's actor, and the first epoch of the newest one. Known after `prepare`.
        self.actors: list[RankHandle] = []
        self.state_epoch = number
        #: By uid, how each pod first became unhealthy. Its recovery does not mend this epoch.
        self.unhealthy: dict[str, PodHealth] = {}
        #: Whether the user's code has been started.
        self.launched = False
        #: Known after `enter`.
        self.keeping = Keeping()
        self.launch_of_job: Launch | None = None
        #: By the loop's clock, until when a rank of the group has waited at a debugger's prompt.
        self.prompt_until = -math.inf
        #: By rank, what a verification found.
        self._wrong_values: dict[int, str] = {}
        self._on_wrong_values = on_wrong_values

    async def prepare(self, replace_processes: bool) -> None:
        """Give every rank a process that is free and has torch imported."""
        await self._on_pods(lambda container, _: container.agent.end(self.number - 1))
        pids = await self._on_ranks(
            lambda info: self.containers[info.pod_index].prepare_rank(
                info.local_rank, self.number, replace_processes
            )
        )
        await self._on_pods(
            lambda container, infos: container.agent.watch(
                self.number, {info.rank: pids[info.rank] for info in infos}
            )
        )
        processes = [self._process(info) for info in self.rank_infos]
        self.actors = [process.actor for process in processes]
        self.state_epoch = max(process.first_epoch for process in processes)

    async def rendezvous(self) -> Address:
        seconds = self.desired.rendezvous_seconds
        timeout = max(seconds, self.desired.hang_seconds) + _TORCH_MARGIN_SECONDS
        opened = await gather_by_rank({0: self.actors[0].open_store(self.rank_infos[0])}, seconds)
        master: Address = opened[0]
        await self._on_ranks(
            lambda info: self.actors[info.rank].join(info, master, timeout), seconds
        )
        return master

    async def verify(
        self, measure: bool, earlier: VerificationReport | None
    ) -> VerificationReport | None:
        """It also measures if the ranks use a transport that the `earlier` figures are not of."""
        reports = await self._on_ranks(
            lambda info: self.verifying(info.rank, self.actors[info.rank].verify(info, measure)),
            self.desired.rendezvous_seconds,
        )
        for container in self.containers:
            container.checked = True
        transports = {name for report in reports for name in report.transports}
        if not measure:
            changed = earlier and transports.difference(earlier.transports)
            return await self.verify(True, earlier) if changed else None
        results = [report.measured for report in reports if report.measured]
        bandwidth = min(result.bus_bandwidth for result in results)
        if self.desired.min_bus_bandwidth and len(self.rank_infos) > 1:
            bandwidth = await self._qualify(self.desired.min_bus_bandwidth)
        return VerificationReport(
            first_collective_seconds=max(result.first_collective_seconds for result in results),
            latency_seconds=max(result.latency_seconds for result in results),
            bus_bandwidth=bandwidth,
            hang_detection=all(result.hang_detection for result in results),
            transports=tuple(sorted(transports)),
        )

    def verifying(self, rank: int, call: Awaitable[T]) -> Awaitable[T]:
        """Await a call that checks values. Wrong ones count even if the wait is cancelled."""

        def done(task: asyncio.Future[T]) -> None:
            if not task.cancelled() and isinstance(error := task.exception(), ActorCallError):
                self._note_wrong_values(diagnosis.step_error(rank, error.cause, ""))

        task = asyncio.ensure_future(call)
        task.add_done_callback(done)
        return asyncio.shield(task)

    def note(self, error: StepError) -> None:
        """Keep an error with which a rank broke the epoch during a call."""
        self.error = self.error or error
        self._note_wrong_values(error)

    def _note_wrong_values(self, error: StepError) -> None:
        if error.reason == WRONG_VALUES and error.rank is not None:
            self._wrong_values[error.rank] = error.message
            self._on_wrong_values()

    async def _qualify(self, least: int) -> int:
        nodes = [pod.node for pod, _ in self.members]
        try:
            answers: list[tuple[int, SlowNode | None]] = await self._on_ranks(
                lambda info: self.verifying(
                    info.rank, self.actors[info.rank].qualify(info, nodes, least)
                ),
                self.desired.rendezvous_seconds * _SURVEY_TIMEOUT_FACTOR,
            )
        except StepFailed as failed:
            if failed.error.reason != diagnosis.RENDEZVOUS_TIMEOUT:
                raise
            raise StepFailed(
                StepError(None, SLOW_FABRIC, f"too slow to measure: {failed}")
            ) from None
        bandwidth, slow = answers[0]
        if bandwidth < least:
            raise StepFailed(diagnosis.slow_fabric(bandwidth, least, slow))
        return bandwidth

    async def enter(self, unformed_links: Callable[[], Set[str]]) -> None:
        """Have each rank build its actor, or call `on_formed` on the one that it has."""

        async def enter(info: RankInfo) -> None:
            self.keeping = await self.actors[info.rank].enter(info, self._links(info))
            self._process(info).has_actor = True

        self.launched = True
        building = {info.rank for info in self.rank_infos if not self._process(info).has_actor}
        entering = {info.rank: asyncio.ensure_future(enter(info)) for info in self.rank_infos}

        def awaiting_links() -> list[int]:
            names = unformed_links()
            return [i.rank for i in self.rank_infos if names and names & set(self._links(i))]

        async def watch_actors() -> NoReturn:
            raise StepFailed(
                await deadlines.for_actors(
                    entering, building, awaiting_links, self._hang_seconds, self.stacks
                )
            )

        await first_of(gather_by_rank(entering), watch_actors(), self.watch_joins())

    async def watch_joins(self) -> NoReturn:
        """Fail once ranks have waited too long for another to create a process group with them."""
        raise StepFailed(
            await deadlines.for_joins(self._longest_join, self._hang_seconds, self.stacks)
        )

    async def clear(self) -> None:
        """Stop the last job, and have the processes that verified give their GPU memory back."""

        async def clear(container: ContainerActors, _: object) -> None:
            await container.agent.end(self.number - 1)
            await container.kill_ranks_and_standbys()

        await self._on_pods(clear)

    async def launch(self, restarts: int, saved_step: int) -> Address:
        """Start the job, after `clear`."""
        first = self.containers[0]
        reserved = first.agent.reserve_port(first.node.host)
        (master,) = await gather_by_rank({0: reserved}, describe=diagnosis.agent_error)
        launch = Launch(
            self.role.command,
            master,
            self.desired.group,
            restarts,
            self.desired.max_restarts,
            own_world=not self.role.default_process_group,
            saved_step=saved_step,
            snapshots=bool(self.role.snapshot_memory),
        )

        async def start(container: ContainerActors, infos: list[RankInfo]) -> None:
            # This replaces the heartbeat with the verifying processes' exits, of the same epoch.
            container.record(await container.agent.launch(infos, launch))

        self.launched, self.launch_of_job = True, launch
        await self._on_pods(start)
        return master

    def exits(self, container: ContainerActors) -> tuple[RankExit, ...]:
        return container.heartbeat.exits if container.heartbeat.epoch == self.number else ()

    def member_of(self, rank: int) -> tuple[DesiredPod, ContainerActors]:
        return self.members[self.rank_infos[rank].pod_index]

    def progress(self) -> list[RankProgress]:
        return [rank for heartbeat in self.heartbeats() for rank in heartbeat.progress]

    def idle_seconds(self) -> float:
        """For how long no running rank has ended a step or begun a collective."""
        return min((heartbeat.idle_seconds for heartbeat in self.heartbeats()), default=0.0)

    def seconds_since_prompt(self) -> float:
        return max(asyncio.get_running_loop().time() - self.prompt_until, 0.0)

    def heartbeats(self) -> list[Heartbeat]:
        return [c.heartbeat for c in self.containers if c.heartbeat.epoch == self.number]

    def hung(self, container: ContainerActors) -> bool:
        heartbeat = container.heartbeat
        return heartbeat.epoch == self.number and heartbeat.stalled_seconds >= self._hang_seconds()

    def succeeded(self) -> bool:
        finished = sum(
            exit.code == 0 and not exit.stopped_by_agent
            for c in self.containers
            for exit in self.exits(c)
        )
        return finished == len(self.rank_infos)

    async def stacks(self) -> list[RankStack]:
        async def ask(container: ContainerActors) -> list[RankStack]:
            with contextlib.suppress(ActorCallError, asyncio.TimeoutError):
                return list(await asyncio.wait_for(container.agent.stacks(), 5))
            return []

        return [rank for pod in await asyncio.gather(*map(ask, self.containers)) for rank in pod]

    async def diagnose(self) -> diagnosis.Diagnosis | None:
        """Find out why the epoch broke. None if nothing failed."""
        hung = await self.stacks() if any(map(self.hung, self.containers)) else []
        if self.error and self.error.reason == diagnosis.RENDEZVOUS_TIMEOUT:
            self.error = diagnosis.with_missing_ranks(self.error, await self.stacks())
        evidence = await self._gather_evidence(hung)
        if not hung and not diagnosis.certain_cause(evidence):
            if diagnosis.timed_out(evidence):
                evidence = self._evidence(await self.stacks())
            elif self.role.command and diagnosis.only_peer_errors(evidence):
                evidence = await self._wait_for_leaving_ranks()
        found = diagnosis.likeliest_cause(evidence)
        return found and replace(found, failure=replace(found.failure, time=time.time()))

    async def nodes_that_exit_with(self, code: int | None) -> set[str]:
        """Give the other ranks a moment to fail too, and name the nodes where any has so."""
        evidence = await self._poll(
            lambda found, waited: (
                len(found.exits) == len(self.rank_infos) or waited >= CAUSE_TIMEOUT_SECONDS
            )
        )
        alike = (exit for exit in evidence.failed(Fault.OWN) if exit.code == code)
        return {evidence.pod_of(exit.rank).node for exit in alike}

    async def _gather_evidence(self, hung: Sequence[RankStack]) -> diagnosis.Evidence:
        """Wait until the cause is certain, or every pod has answered."""
        refreshing = asyncio.gather(*map(_refresh_heartbeat, self.containers))

        def enough(evidence: diagnosis.Evidence, waited: float) -> bool:
            overdue = waited >= CAUSE_TIMEOUT_SECONDS
            if evidence.wrong_values:
                return overdue or len(evidence.wrong_values) == len(self.rank_infos)
            if diagnosis.certain_cause(evidence):
                return True
            if diagnosis.only_peer_errors(evidence):
                return refreshing.done() and overdue
            return refreshing.done() or (overdue and bool(evidence.failed(Fault.OWN)))

        try:
            return await self._poll(enough, hung)
        finally:
            refreshing.cancel()
            refreshing.add_done_callback(discard)

    async def _wait_for_leaving_ranks(self) -> diagnosis.Evidence:
        """A script that fails may close its connections long before it exits."""
        leaving = {stack.rank: stack for stack in await self.stacks() if stack.leaving}

        def remaining(evidence: diagnosis.Evidence) -> list[int]:
            return sorted(leaving.keys() - {exit.rank for exit in evidence.exits})

        def enough(evidence: diagnosis.Evidence, waited: float) -> bool:
            found = diagnosis.certain_cause(evidence) or not diagnosis.only_peer_errors(evidence)
            return bool(found) or not remaining(evidence) or waited >= LEAVING_SECONDS

        evidence = await self._poll(enough)
        return replace(evidence, leaving=[leaving[rank] for rank in remaining(evidence)])

    async def _poll(
        self, enough: Callable[[diagnosis.Evidence, float], bool], hung: Sequence[RankStack] = ()
    ) -> diagnosis.Evidence:
        """Look at the evidence until it is `enough` for the seconds that have passed."""
        clock = asyncio.get_running_loop().time
        start = clock()
        while True:
            evidence = self._evidence(hung)
            if enough(evidence, clock() - start):
                return evidence
            await asyncio.sleep(_EVIDENCE_POLL_SECONDS * max(1, len(self.containers) // 8))

    def _process(self, info: RankInfo) -> RankProcess:
        return self.containers[info.pod_index].ranks[info.local_rank]

    def _hang_seconds(self) -> float:
        """A wait counts only from when the last rank left a debugger's prompt."""
        seconds = self.desired.hang_seconds
        return seconds if self.seconds_since_prompt() >= seconds else math.inf

    def _longest_join(self) -> float:
        if not self.role.default_process_group:
            return 0.0  # The user's own groups may number the ranks in any way.
        return max((heartbeat.joining_seconds for heartbeat in self.heartbeats()), default=0.0)

    def _links(self, info: RankInfo) -> list[str]:
        return [
            link.name
            for link in self.desired.links
            for member in link.members
            if member.role == info.role and (not member.ranks or info.rank in member.ranks)
        ]

    def _evidence(self, hung: Sequence[RankStack]) -> diagnosis.Evidence:
        pods = [
            diagnosis.PodEvidence(
                pod,
                self.unhealthy.get(pod.uid, PodHealth.HEALTHY),
                self.exits(c),
                c.heartbeat.log_tail,
            )
            for pod, c in self.members
        ]
        return diagnosis.Evidence(
            self.role.name,
            pods,
            self.error,
            hung,
            self.desired.hang_seconds,
            self.launched,
            self._wrong_values,
            elastic=bool(self.role.min_replicas),
        )

    async def _on_ranks(
        self, work: Callable[[RankInfo], Awaitable[T]], seconds: float | None = None
    ) -> list[T]:
        return await gather_by_rank({info.rank: work(info) for info in self.rank_infos}, seconds)

    async def _on_pods(
        self, work: Callable[[ContainerActors, list[RankInfo]], Awaitable[T]]
    ) -> list[T]:
        size = self.role.ranks_per_pod
        return await gather_by_rank(
            {
                pod.first_rank: work(
                    container, self.rank_infos[pod.first_rank : pod.first_rank + size]
                )
                for pod, container in self.members
            },
            describe=diagnosis.agent_error,
        )


async def _refresh_heartbeat(container: ContainerActors) -> None:
    """Get a current heartbeat. If the pod is gone or draining, its monitor will report that."""
    while True:
        with contextlib.suppress(ActorCallError):
            container.record(await container.agent.heartbeat(-1))
            if not container.heartbeat.draining:
                return
        await asyncio.sleep(0.1)
