"""One call, from the moment that it is sent to the ranks until they are fit for the next.

The caller hears of an error as soon as its cause is known. The flight goes on after that, to bring
the other ranks back, and to give up the communicator if they may be out of step.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from kubecollective_worker.contracts.calls import CallResult, RankOutcome, Request, ResultKind
from kubecollective_worker.contracts.ranks import name_ranks
from kubecollective_worker.sequencing import policy
from kubecollective_worker.sequencing.interface import EpochEnd, Formation, Ranks
from kubecollective_worker.sequencing.output import OutputMerger


@dataclass(frozen=True)
class CallTimeouts:
    """In seconds."""

    #: After one rank raises, how long the others may take to finish by themselves.
    grace: float = 0.5
    #: After an echo, how long to wait for its cause.
    peer_error: float = 5.0
    #: After a rank's process is lost, how long the role may take to say why.
    death: float = 30.0
    #: After a call has failed, how long the work that it queued on the GPUs may take to end.
    drain: float = 30.0
    #: How often output is read while a call prints, and while it is silent. A read costs CPU
    #: time in every pod.
    output_interval: float = 0.1
    silent_interval: float = 0.8
    #: How long the last read may take.
    output_timeout: float = 0.5


class CallExecution:
    def __init__(
        self,
        ranks: Ranks,
        formation: Formation,
        ended: asyncio.Future[EpochEnd],
        called: Sequence[int],
        answer: asyncio.Future[CallResult],
        transcript: OutputMerger,
        timing: CallTimeouts,
    ) -> None:
        self._ranks = ranks
        self._formation = formation
        self._epoch = formation.epoch
        self._ended = ended
        self._called = called
        self._answer = answer
        self._transcript = transcript
        self._timing = timing
        self._waits: list[asyncio.Future[RankOutcome]] = []
        #: In order of arrival.
        self._outcomes: dict[int, RankOutcome] = {}
        self._dead: set[int] = set()
        self._troubled = False
        self._cause_known = False
        self._changed = asyncio.Event()
        self._relay: asyncio.Task[None] | None = None

    def unfinished(self) -> list[int]:
        return [rank for rank in self._called if rank not in self._outcomes]

    async def fly(self, request: Request, unwind_seconds: float) -> bool:
        """Run the call and give its answer. Returns whether it went well on every rank."""
        self._answer.add_done_callback(self._wake)
        self._ended.add_done_callback(self._wake)
        # Most calls are over before their output is worth a read of its own.
        timer = asyncio.get_running_loop().call_later(self._timing.output_interval, self._listen)
        try:
            self._send(self._called, request)
            await self._until(self._over)
            if self._went_well() and self._gpu_busy() and not self._unpaired():
                self._resume(request)
                await self._until(self._over)
            if self._went_well():
                return await self._land()
            await self._explain()
            await self._settle(request, unwind_seconds)
            return False
        finally:
            timer.cancel()
            self._ended.remove_done_callback(self._wake)
            for pending in (*self._waits, self._relay):
                if pending:
                    pending.cancel()

    def _send(self, ranks: Sequence[int], request: Request) -> None:
        for rank in ranks:
            self._outcomes.pop(rank, None)
            wait = asyncio.ensure_future(self._ranks.execute(self._epoch, rank, request))
            wait.add_done_callback(partial(self._arrive, rank))
            self._waits.append(wait)

    def _resume(self, request: Request) -> None:
        """The ranks' collectives pair up, so it is worth waiting until they have ended."""
        self._send(self._gpu_busy(), replace(request, payload=b"", code={}, resume=True))

    async def _land(self) -> bool:
        unpaired = self._unpaired()
        results = tuple(self._outcomes[rank].reply.result for rank in self._called)
        await self._give(unpaired or CallResult(ResultKind.DONE, values=results))
        # Without counts, unequal numbers of operations may be sends, or a stray collective.
        counted = all(outcome.counted for outcome in self._outcomes.values())
        if unpaired or not (counted or self._in_step()):
            await self._abandon()
        return not unpaired

    async def _explain(self) -> None:
        """Wait for the cause of the trouble, and tell the caller."""
        timing = self._timing
        await self._until(
            lambda: self._cause_known or bool(self._dead) or self._nothing_to_wait_for(),
            timing.peer_error,
        )
        await self._until(self._nothing_to_wait_for, timing.grace)
        if self._dead or not self._cause_known:  # The role may know more than the ranks said.
            await self._until(self._moot, timing.death if self._dead else timing.grace)
        if self._answer.done():
            return
        raised = policy.raised_by_rank(self._outcomes)
        ending = self._ended.result() if self._ended.done() else None
        if ending and (ending.state_lost or ending.failure or not self._cause_known):
            verdict = policy.cut_short(ending)
        elif self._dead:
            message = f"{name_ranks(self._dead)} stopped answering during this call"
            verdict = CallResult(ResultKind.RAISED, message, min(self._dead))
        elif raised:
            verdict = policy.blame(raised)
        else:
            verdict = CallResult(ResultKind.UNAVAILABLE, "the call was interrupted on the ranks")
        await self._give(verdict)

    async def _settle(self, request: Request, unwind_seconds: float) -> None:
        linked = any(outcome.linked for outcome in self._outcomes.values())
        if (linked or not self._all_back()) and not self._ended.done():
            self._ranks.interrupt(self._epoch)
            await self._until(lambda: self._all_back() or self._ended.done(), unwind_seconds)
        if self._gpu_busy() and self._in_step() and not self._ended.done():
            self._resume(request)
            await self._until(lambda: self._all_back() or self._ended.done(), self._timing.drain)
        if self._dead:  # Abandoning now would hide the failure from the role's own inquest.
            await self._until(self._ended.done, self._timing.death)
        if self._gpu_busy() or not self._in_step():
            await self._abandon()

    async def _abandon(self) -> None:
        if not self._ended.done():
            self._ranks.abandon(self._epoch)
            await self._until(self._ended.done)

    async def _give(self, verdict: CallResult) -> None:
        """Pass on the last of the output, and then the verdict."""
        if verdict.kind is not ResultKind.DONE and (running := set(self.unfinished()) - self._dead):
            await self._read(sorted(running), self._timing.output_timeout)
        if not self._answer.done():
            self._answer.set_result(verdict)

    def _listen(self) -> None:
        self._relay = asyncio.create_task(self._relay_output())

    async def _relay_output(self) -> None:
        pause = self._timing.output_interval
        while not self._moot():
            before = self._transcript.offsets(self._called)
            await self._read(self.unfinished(), timeout=None)
            if self._transcript.offsets(self._called) == before:
                pause = min(2 * pause, self._timing.silent_interval)
            else:
                pause = self._timing.output_interval
            await asyncio.sleep(pause)

    async def _read(self, ranks: Sequence[int], timeout: float | None) -> None:
        with contextlib.suppress(Exception):  # Output is never worth failing a call for.
            reading = self._ranks.printed(self._epoch, self._transcript.offsets(ranks))
            for rank, piece in (await asyncio.wait_for(reading, timeout)).items():
                self._transcript.add(rank, piece)

    def _arrive(self, rank: int, wait: asyncio.Future[RankOutcome]) -> None:
        if wait.cancelled() or wait.exception():
            self._dead.add(rank)
            self._troubled = True
        else:
            outcome = self._outcomes[rank] = wait.result()
            reply = outcome.reply
            self._troubled |= reply is None or reply.result is None
            self._cause_known |= bool(reply and reply.raised and not reply.raised.peer_error)
            self._transcript.add(rank, outcome.printed)
        if self._troubled or self._all_back():
            self._changed.set()

    def _unpaired(self) -> CallResult | None:
        return policy.unpaired(self._outcomes, self._formation.world_size)

    def _in_step(self) -> bool:
        return policy.in_step(self._outcomes, len(self._called), self._formation.world_size)

    def _gpu_busy(self) -> list[int]:
        return [rank for rank, outcome in self._outcomes.items() if outcome.gpu_busy]

    def _went_well(self) -> bool:
        return self._all_back() and not self._troubled

    def _over(self) -> bool:
        return self._troubled or self._nothing_to_wait_for()

    def _all_back(self) -> bool:
        return len(self._outcomes) + len(self._dead) == len(self._called)

    def _moot(self) -> bool:
        """Whether the caller has gone, or the epoch has."""
        return self._answer.done() or self._ended.done()

    def _nothing_to_wait_for(self) -> bool:
        return self._all_back() or self._moot()

    def _wake(self, _: object) -> None:
        self._changed.set()

    async def _until(self, condition: Callable[[], bool], timeout: float | None = None) -> None:
        async def wait() -> None:
            while not condition():
                self._changed.clear()
                await self._changed.wait()

        with contextlib.suppress(asyncio.TimeoutError):
            await (wait() if timeout is None else asyncio.wait_for(wait(), timeout))
