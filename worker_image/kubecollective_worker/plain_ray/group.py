"""One group in the keeper: forms it, carries its calls, and forms it again on the same actors."""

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
from kubecollective_worker.plain_ray.channel import PULSE_SECONDS, Line, Tickets
from kubecollective_worker.plain_ray.messages import Invitation, Message, Place, Record
from kubecollective_worker.sequencing.interface import EpochEnd, Formation

#: An actor cannot exit while it waits for orders.
_POLL_SECONDS = 2
#: An actor that takes longer to quit does so by itself, at the latest when it joins another group.
_QUIT_SECONDS = 10
#: A larger request goes through the object store once, and not once for each rank.
_INLINE_BYTES = 100_000


def assign_ranks(record: Record, places: Sequence[Place], epoch: int) -> list[RankInfo]:
    """Ranks follow the list of actors. A node stands for a pod."""
    nodes = [place.node for place in places]
    distinct = list(dict.fromkeys(nodes))
    return [
        RankInfo(
            role=record.name,
            backend=record.backend,
            epoch=epoch,
            rank=rank,
            world_size=len(places),
            local_rank=nodes[:rank].count(place.node),
            local_world_size=nodes.count(place.node),
            pod_index=distinct.index(place.node),
            pod_count=len(distinct),
            host=place.host,
            gpu=place.gpu,
        )
        for rank, place in enumerate(places)
    ]


class ActorRanks:
    """Implements `calls.contract.Ranks`."""

    def __init__(self, record: Record, lines: Sequence[Line], tickets: Tickets) -> None:
        self.record = record
        self.lines = lines
        #: What broke the group for good.
        self.failure: FailureReport | None = None
        #: The ranks that have yet to finish the present step of a formation.
        self.awaited: set[int] = set()
        self._tickets = tickets
        self._places: dict[int, Place] = {}
        self._lost: set[int] = set()
        self._orders: list[asyncio.Queue[Message]] = [asyncio.Queue() for _ in lines]
        self._epoch = 1
        self._ending: asyncio.Future[EpochEnd] = asyncio.Future()
        self._settled = asyncio.Event()
        self._closed = ""
        self._calls = 0
        self._latest_call: dict[int, int] = {}
        self._shared: tuple[Any, Any] = (None, None)
        self._forming: asyncio.Task[None] | None = None
        self._pulses: list[asyncio.Task[None]] = []

    def start(self, namespace: str, current: frozenset[str]) -> None:
        uid, backend = self.record.uid, self.record.backend
        invitations = [
            (Invitation(uid, backend, rank, namespace, current),) for rank in range(len(self.lines))
        ]
        self._forming = asyncio.create_task(self._enlist(self._queue("enlist", invitations)))

    async def close(self) -> None:
        """End all calls, and wait for the actors to leave."""
        self._shut(f"group {self.record.name} has been destroyed", None)
        answers = {rank: self._order(rank, "quit") for rank in self._places}
        for _ in range(int(_QUIT_SECONDS / PULSE_SECONDS)):
            if not (due := [a for r, a in answers.items() if not (a.done() or self._gone(r))]):
                break
            await asyncio.wait(due, timeout=PULSE_SECONDS)
        for pending in (*answers.values(), *self._pulses):
            pending.cancel()

    def all_gone(self) -> bool:
        return all(line.dead for line in self.lines)

    async def orders(self, rank: int) -> list[Message]:
        queue, orders = self._orders[rank], []
        with contextlib.suppress(asyncio.TimeoutError):
            orders.append(await asyncio.wait_for(queue.get(), _POLL_SECONDS))
        return orders + [queue.get_nowait() for _ in range(queue.qsize())]

    async def formed(self) -> Formation:
        while not self._settled.is_set():
            await self._settled.wait()
        if self._closed:
            raise RoleUnavailable(self._closed)
        return Formation(self._epoch, len(self.lines), state_epoch=1)

    def execute(self, epoch: int, rank: int, request: Any) -> Awaitable[RankOutcome]:
        if request.size > _INLINE_BYTES:
            if self._shared[0] is not request:
                self._shared = (request, ray.put(request))
                asyncio.get_running_loop().call_soon(setattr, self, "_shared", (None, None))
            request = self._shared[1]
        self._calls = self._latest_call[rank] = self._calls + 1
        step = self.lines[rank].step(
            lambda: self._is_live(epoch), self.record.uid, "execute", epoch, self._calls, request
        )
        return self._outcome(rank, step)

    async def printed(
        self, epoch: int, offsets: Mapping[int, int | None]
    ) -> Mapping[int, OutputChunk]:
        if not self._is_live(epoch):
            return {}
        pieces = await asyncio.gather(
            *(self._order(r, "printed", self._latest_call[r], offsets[r] or 0) for r in offsets)
        )
        return {
            r: got for r, got in zip(offsets, pieces, strict=True) if isinstance(got, OutputChunk)
        }

    def ended(self, epoch: int) -> Awaitable[EpochEnd]:
        if epoch == self._epoch:
            return asyncio.shield(self._ending)
        return asyncio.sleep(0, EpochEnd(None, state_lost=False))

    def interrupt(self, epoch: int) -> None:
        if self._is_live(epoch):
            self._tell_all("interrupt", self._calls)

    def abandon(self, epoch: int) -> None:
        if self._is_live(epoch):
            self._tell_all("end", epoch)
            self._ending.set_result(EpochEnd(None, state_lost=False))
            self._epoch, self._ending = epoch + 1, asyncio.Future()
            self._settled.clear()
            self._forming = asyncio.create_task(self._form())

    async def _enlist(self, steps: Sequence[asyncio.Task[Any]]) -> None:
        await self._all(steps)
        await self._form()

    async def _form(self) -> None:
        epoch, size = self._epoch, len(self.lines)
        places = [self._places[rank] for rank in range(size)]
        standalone = not all(place.default_is_free for place in places)
        rank_infos = [(info, standalone) for info in assign_ranks(self.record, places, epoch)]
        master, *_ = await self._all(self._queue("prepare", rank_infos))
        await self._all(self._queue("join", [(epoch, master)] * size))
        await self._all(self._queue("verify", [(epoch,)] * size))
        await self._all(self._queue("enter", [(epoch,)] * size))
        self._settled.set()

    def _queue(self, method: str, args: Sequence[tuple[Any, ...]]) -> list[asyncio.Task[Any]]:
        return [
            line.step(lambda: not self._closed, self.record.uid, method, *own)
            for line, own in zip(self.lines, args, strict=True)
        ]

    async def _all(self, steps: Sequence[asyncio.Task[Any]]) -> list[Any]:
        """Wait for a step of a formation. A failure shuts the group, which cancels the caller."""

        async def one(rank: int) -> Any:
            outcome = await asyncio.shield(steps[rank])
            self.awaited.discard(rank)
            if isinstance(outcome, FormationError):
                self._fail(rank, outcome)
            elif isinstance(outcome, Place):
                self._places[rank] = outcome
                self._pulses.append(asyncio.create_task(self._watch(rank)))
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
        line = self.lines[rank]
        while not line.dead:
            await asyncio.sleep(PULSE_SECONDS)
            if lost := await line.loss(self.record.uid):
                self._lost.add(rank)
                self._fail(rank, lost)

    def _gone(self, rank: int) -> bool:
        return self.lines[rank].dead or rank in self._lost

    def _fail(self, rank: int, error: FormationError) -> None:
        self._shut(
            f"group {self.record.name} is broken: rank {rank} failed ({error.reason}: {error}). "
            "Destroy it, and create it again",
            FailureReport(error.reason, error.message, rank=rank, log_tail=error.details),
        )

    def _shut(self, why: str, failure: FailureReport | None) -> None:
        if self._closed:
            return
        self._closed, self.failure = why, failure
        self._tell_all("end", sys.maxsize)
        self._ending.set_result(EpochEnd(failure, state_lost=False))
        self._settled.set()
        if self._forming:
            self._forming.cancel()

    def _is_live(self, epoch: int) -> bool:
        return epoch == self._epoch and not self._closed

    def _tell_all(self, method: str, *args: Any) -> None:
        for rank in range(len(self.lines)):
            self._order(rank, method, *args).cancel()

    def _order(self, rank: int, method: str, *args: Any) -> asyncio.Future[Any]:
        ticket, answer = self._tickets.issue()
        self._orders[rank].put_nowait(Message(self.record.uid, ticket, method, args))
        return answer
