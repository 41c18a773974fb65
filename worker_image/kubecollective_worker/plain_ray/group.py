"""One group in the registry: forms it, sends its calls, and forms it again on the same actors."""

from __future__ import annotations

import asyncio
import contextlib
import sys
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any

import ray

from kubecollective_worker.contracts.calls import OutputChunk, RankOutcome
from kubecollective_worker.contracts.errors import FormationError, RoleUnavailable
from kubecollective_worker.contracts.protocol import FailureReport
from kubecollective_worker.contracts.ranks import RankInfo
from kubecollective_worker.plain_ray.channel import LIVENESS_SECONDS, ActorChannel, PendingReplies
from kubecollective_worker.plain_ray.messages import (
    ActorPlacement,
    GroupRecord,
    MemberMessage,
    MemberSpec,
)
from kubecollective_worker.sequencing.delivery import deliver_each
from kubecollective_worker.sequencing.interface import Deliver, EpochEnd, Formation
from kubecollective_worker.sequencing.large_requests import shared_if_large

#: How long a poll for control messages waits. An actor cannot exit while it has one open.
_POLL_SECONDS = 2
#: An actor that takes longer to quit does so by itself, at the latest when it joins another group.
_QUIT_SECONDS = 10


def assign_ranks(
    record: GroupRecord, placements: Sequence[ActorPlacement], epoch: int
) -> list[RankInfo]:
    """Give each actor the rank of its place in the list. A Ray node counts as a pod."""
    nodes = [placement.node for placement in placements]
    distinct = list(dict.fromkeys(nodes))
    return [
        RankInfo(
            role=record.name,
            backend=record.backend,
            epoch=epoch,
            rank=rank,
            world_size=len(placements),
            local_rank=nodes[:rank].count(placement.node),
            local_world_size=nodes.count(placement.node),
            pod_index=distinct.index(placement.node),
            pod_count=len(distinct),
            host=placement.host,
            gpu=placement.gpu,
        )
        for rank, placement in enumerate(placements)
    ]


class ActorRanks:
    """The ranks of one group, for its sequencer. Implements `sequencing.interface.Ranks`."""

    def __init__(
        self, record: GroupRecord, channels: Sequence[ActorChannel], replies: PendingReplies
    ) -> None:
        self.record = record
        self.channels = channels
        #: What broke the group for good.
        self.failure: FailureReport | None = None
        #: The ranks that have yet to finish the present step of a formation.
        self.awaited: set[int] = set()
        self._replies = replies
        self._placements: dict[int, ActorPlacement] = {}
        self._lost: set[int] = set()
        self._control_queues: list[asyncio.Queue[MemberMessage]] = [
            asyncio.Queue() for _ in channels
        ]
        self._epoch = 1
        #: Why the group last formed again.
        self._cause = ""
        self._ending: asyncio.Future[EpochEnd] = asyncio.Future()
        self._formed_or_stopped = asyncio.Event()
        self._closed = ""
        self._calls = 0
        self._latest_call: dict[int, int] = {}
        self._forming: asyncio.Task[None] | None = None
        self._monitors: list[asyncio.Task[None]] = []

    def start(self, namespace: str, current: frozenset[str]) -> None:
        uid, backend = self.record.uid, self.record.backend
        specs = [
            (MemberSpec(uid, backend, rank, namespace, current),)
            for rank in range(len(self.channels))
        ]
        self._forming = asyncio.create_task(self._add_member(self._queue("add_member", specs)))

    async def close(self) -> None:
        """End all calls, and wait for the actors to leave."""
        self._stop(f"group {self.record.name} has been destroyed", None)
        replies = {rank: self._send_control(rank, "quit") for rank in self._placements}
        for _ in range(int(_QUIT_SECONDS / LIVENESS_SECONDS)):
            if not (due := [a for r, a in replies.items() if not (a.done() or self._gone(r))]):
                break
            await asyncio.wait(due, timeout=LIVENESS_SECONDS)
        for pending in (*replies.values(), *self._monitors):
            pending.cancel()

    def all_gone(self) -> bool:
        return all(channel.dead for channel in self.channels)

    async def control_messages(self, rank: int) -> list[MemberMessage]:
        queue, messages = self._control_queues[rank], []
        with contextlib.suppress(asyncio.TimeoutError):
            messages.append(await asyncio.wait_for(queue.get(), _POLL_SECONDS))
        return messages + [queue.get_nowait() for _ in range(queue.qsize())]

    async def formed(self) -> Formation:
        while not self._formed_or_stopped.is_set():
            await self._formed_or_stopped.wait()
        if self._closed:
            raise RoleUnavailable(self._closed)
        return Formation(self._epoch, len(self.channels), state_epoch=1, cause=self._cause)

    def execute(
        self, epoch: int, ranks: Sequence[int], request: Any, deliver: Deliver
    ) -> Sequence[asyncio.Future[Any]]:
        self._calls += 1
        self._latest_call |= dict.fromkeys(ranks, self._calls)
        step = (self.record.uid, "execute", epoch, self._calls, shared_if_large(request, ray.put))
        steps = {r: self.channels[r].step(lambda: self._is_live(epoch), *step) for r in ranks}
        return deliver_each({rank: self._outcome(rank, steps[rank]) for rank in ranks}, deliver)

    async def printed(
        self, epoch: int, offsets: Mapping[int, int | None]
    ) -> Mapping[int, OutputChunk]:
        if not self._is_live(epoch):
            return {}
        pieces = await asyncio.gather(
            *(
                self._send_control(r, "printed", self._latest_call[r], offsets[r] or 0)
                for r in offsets
            )
        )
        return {
            r: got for r, got in zip(offsets, pieces, strict=True) if isinstance(got, OutputChunk)
        }

    async def collectives_begun(self, epoch: int, rank: int) -> Mapping[str, int]:
        answer = await self._send_control(rank, "collectives_begun") if self._is_live(epoch) else {}
        return answer if isinstance(answer, dict) else {}

    def ended(self, epoch: int) -> Awaitable[EpochEnd]:
        if epoch == self._epoch:
            return asyncio.shield(self._ending)
        return asyncio.sleep(0, EpochEnd(None, state_lost=False))

    def interrupt(self, epoch: int) -> None:
        if self._is_live(epoch):
            self._send_to_all("interrupt", self._calls)

    def abandon(self, epoch: int, cause: str = "") -> None:
        if self._is_live(epoch):
            self._send_to_all("end", epoch)
            self._cause = cause
            self._ending.set_result(EpochEnd(None, state_lost=False, cause=cause))
            self._epoch, self._ending = epoch + 1, asyncio.Future()
            self._formed_or_stopped.clear()
            self._forming = asyncio.create_task(self._form())

    async def _add_member(self, steps: Sequence[asyncio.Task[Any]]) -> None:
        await self._all(steps)
        await self._form()

    async def _form(self) -> None:
        epoch, size = self._epoch, len(self.channels)
        placements = [self._placements[rank] for rank in range(size)]
        standalone = not all(placement.owns_default_group for placement in placements)
        rank_infos = assign_ranks(self.record, placements, epoch)

        def on_all(method: str, *args: Any) -> Awaitable[list[Any]]:
            return self._all(self._queue(method, [(info, *args) for info in rank_infos]))

        master, *_ = await on_all("prepare", standalone)
        await on_all("join", master)
        await on_all("verify")
        await on_all("enter")
        self._formed_or_stopped.set()

    def _queue(self, method: str, args: Sequence[tuple[Any, ...]]) -> list[asyncio.Task[Any]]:
        return [
            channel.step(lambda: not self._closed, self.record.uid, method, *own)
            for channel, own in zip(self.channels, args, strict=True)
        ]

    async def _all(self, steps: Sequence[asyncio.Task[Any]]) -> list[Any]:
        """Wait for a step of a formation. A failure stops the group, which cancels the caller."""

        async def one(rank: int) -> Any:
            outcome = await asyncio.shield(steps[rank])
            self.awaited.discard(rank)
            if isinstance(outcome, FormationError):
                self._fail(rank, outcome)
            elif isinstance(outcome, ActorPlacement):
                self._placements[rank] = outcome
                self._monitors.append(asyncio.create_task(self._watch(rank)))
            return outcome

        self.awaited = set(range(len(steps)))
        return await asyncio.gather(*map(one, range(len(steps))))

    async def _outcome(self, rank: int, step: asyncio.Task[Any]) -> RankOutcome:
        outcome = await asyncio.shield(step)
        if isinstance(outcome, FormationError):
            self._fail(rank, outcome)
            raise outcome
        return outcome or RankOutcome(None)

    async def _watch(self, rank: int) -> None:
        channel = self.channels[rank]
        while not channel.dead:
            await asyncio.sleep(LIVENESS_SECONDS)
            if lost := await channel.check_membership(self.record.uid):
                self._lost.add(rank)
                self._fail(rank, lost)

    def _gone(self, rank: int) -> bool:
        return self.channels[rank].dead or rank in self._lost

    def _fail(self, rank: int, error: FormationError) -> None:
        self._stop(
            f"group {self.record.name} is broken: rank {rank} failed ({error.reason}: {error}). "
            "Destroy it, and create it again",
            FailureReport(error.reason, error.message, rank=rank, log_tail=error.details),
        )

    def _stop(self, why: str, failure: FailureReport | None) -> None:
        if self._closed:
            return
        self._closed, self.failure = why, failure
        self._send_to_all("end", sys.maxsize)
        self._ending.set_result(EpochEnd(failure, state_lost=False))
        self._formed_or_stopped.set()
        if self._forming:
            self._forming.cancel()

    def _is_live(self, epoch: int) -> bool:
        return epoch == self._epoch and not self._closed

    def _send_to_all(self, method: str, *args: Any) -> None:
        for rank in range(len(self.channels)):
            self._send_control(rank, method, *args).cancel()

    def _send_control(self, rank: int, method: str, *args: Any) -> asyncio.Future[Any]:
        message_id, reply = self._replies.expect()
        self._control_queues[rank].put_nowait(
            MemberMessage(self.record.uid, message_id, method, args)
        )
        return reply
