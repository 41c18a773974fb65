"""Runs one call: sends it to the ranks, reports the result, and readies them for the next call.

After a failure the other ranks are interrupted, and the communicator is abandoned if they may be
out of step. The caller's error waits a moment for that, so that it can say what was lost.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kubecollective_worker.contracts.calls import (
    CallResult,
    Keeping,
    LinkUse,
    RankOutcome,
    Request,
    ResultKind,
    stepped_unevenly,
)
from kubecollective_worker.contracts.errors import RoleUnavailable
from kubecollective_worker.contracts.ranks import name_ranks
from kubecollective_worker.sequencing import large_results, losses, pairing, policy
from kubecollective_worker.sequencing.interface import EpochEnd, Formation, Ranks
from kubecollective_worker.sequencing.output import OutputMerger

#: After a failure, so many of the ranks that are still running are asked what they have begun.
_RANKS_ASKED = 8

#: Judges what a call that returned on all its ranks has begun on links.
LinkCheck = Callable[[Sequence[LinkUse]], pairing.Unpaired | None]


@dataclass(frozen=True)
class CallTimeouts:
    """The timeouts and polling intervals of a call's execution, in seconds."""

    #: After one rank raises, how long the others may take to finish by themselves.
    grace: float = 0.5
    #: After a peer error, how long to wait for the error that caused it.
    peer_error: float = 5.0
    #: After a rank's process dies, how long to wait for the role's diagnosis.
    rank_death: float = 30.0
    #: How long an error is held back to learn what the failure has cost.
    losses: float = 5.0
    #: How much of that it waits for the next epoch, to learn whether the process groups were kept.
    formation: float = 2.0
    #: After a call has failed, how long the work that it queued on the GPUs may take to end.
    gpu_drain: float = 30.0
    #: How often output is read while a call prints, and while it is silent. A read costs CPU
    #: time in every pod.
    output_interval: float = 0.1
    silent_interval: float = 0.8
    #: How long the final read of the output may take.
    output_timeout: float = 0.5

    def output_interval_for(self, ranks: int) -> float:
        """Over 512 ranks are read less often, since a read costs time for each of them."""
        scaled = min(self.output_interval * ranks / 512, self.silent_interval)
        return max(self.output_interval, scaled)


class CallExecution:
    """One running call. Its result goes to `future`, which the caller may cancel at any time."""

    def __init__(
        self,
        ranks: Ranks,
        formation: Formation,
        epoch_end: asyncio.Future[EpochEnd],
        called_ranks: Sequence[int],
        future: asyncio.Future[CallResult],
        output: OutputMerger,
        timeouts: CallTimeouts,
        check_links: LinkCheck = pairing.on_links,
    ) -> None:
        self._ranks = ranks
        self._formation = formation
        self._epoch = formation.epoch
        self._epoch_end = epoch_end
        self._called_ranks = called_ranks
        self._future = future
        self._output = output
        self._timeouts = timeouts
        self._output_interval = timeouts.output_interval_for(len(called_ranks))
        self._check_links = check_links
        #: The caller's error, once its cause is known.
        self._error: CallResult | None = None
        #: Why the epoch is abandoned, once that is decided.
        self._out_of_step = ""
        #: Why a rank that has not returned is already known to be out of step.
        self._ahead = ""
        #: That of the next epoch, if it has formed in time.
        self._keeping: Keeping | None = None
        self._error_timer: asyncio.TimerHandle | None = None
        self._rank_futures: list[asyncio.Future[Any]] = []
        #: In order of arrival.
        self._outcomes: dict[int, RankOutcome] = {}
        #: What `policy.why_out_of_step` says of these outcomes, once it has been asked.
        self._why: str | None = None
        self._dead_ranks: set[int] = set()
        self._failed = False
        self._cause_known = False
        self._changed = asyncio.Event()
        self._output_task: asyncio.Task[None] | None = None

    def unfinished_ranks(self) -> list[int]:
        return [rank for rank in self._called_ranks if rank not in self._outcomes]

    def left_mid_step(self) -> bool:
        """Whether the call has failed inside a model's forward or backward pass on some rank."""
        return any(each.reply and each.reply.mid_step for each in self._outcomes.values())

    def began_everywhere(self) -> bool:
        return sum(bool(each.reply) for each in self._outcomes.values()) == len(self._called_ranks)

    def report_error(self) -> None:
        """Give the caller its error now, if there is one, with what is known of its losses."""
        if self._error is None or self._future.done():
            return
        if self._epoch_end.done():
            note = losses.of_epoch(self._epoch_end.result(), self._out_of_step, self._keeping)
        elif not (self._out_of_step or self._all_returned()):
            note = losses.UNDECIDED
        else:
            why = self._out_of_step or self._why_out_of_step()
            note = losses.of_epoch(None, why) if why else self._note_on_models()
        self._future.set_result(losses.with_note(self._error, note))

    def _note_on_models(self) -> str:
        steps = [each.reply.steps for each in self._outcomes.values() if each.reply]
        notes = {
            losses.MID_STEP: self.left_mid_step(),
            losses.UNEVEN_STEPS: stepped_unevenly(steps),
        }
        return " ".join(note for note, applies in notes.items() if applies)

    async def run(self, request: Request, unwind_seconds: float) -> bool:
        """Run the call, set its result, and clean up. Return whether it succeeded on every rank."""
        self._future.add_done_callback(self._wake)
        self._epoch_end.add_done_callback(self._wake)
        # Polling starts late: most calls end first, and their outcomes carry the output.
        timer = asyncio.get_running_loop().call_later(
            self._output_interval, self._start_polling_output
        )
        try:
            self._send(self._called_ranks, request)
            await self._wait_until(self._failed_or_finished)
            if self._succeeded() and self._gpu_busy_ranks() and not self._unpaired():
                self._resume(request)
                await self._wait_until(self._failed_or_finished)
            if self._succeeded() and not large_results.refusal(self._outcomes):
                await self._release_results(request, wanted=True)
            if self._succeeded():
                succeeded = await self._report_success()
            else:
                await self._report_failure()
                await self._clean_up(request, unwind_seconds)
                succeeded = False
            await self._await_keeping()
            self.report_error()
            await self._release_results(request, wanted=False)
            return succeeded
        finally:
            self.report_error()
            timer.cancel()
            self._epoch_end.remove_done_callback(self._wake)
            for pending in (*self._rank_futures, self._output_task, self._error_timer):
                if pending:
                    pending.cancel()
            # A cancelled task refers back to this object. The cycle would keep the results alive.
            self._rank_futures, self._output_task = [], None

    def _send(self, ranks: Sequence[int], request: Request) -> None:
        self._why = None
        for rank in ranks:
            self._outcomes.pop(rank, None)
        self._rank_futures += self._ranks.execute(self._epoch, ranks, request, self._on_outcomes)

    def _resume(self, request: Request) -> None:
        """Have ranks wait for their queued GPU work, which ends only if collectives pair up."""
        self._send(self._gpu_busy_ranks(), replace(request, payload=b"", code={}, resume=True))

    async def _release_results(self, request: Request, wanted: bool) -> None:
        """Fetch the results that ranks hold back, or have them dropped."""
        holding = set(large_results.holders(self._outcomes))

        def on_released(answers: Mapping[int, RankOutcome | None]) -> None:
            for rank, answer in answers.items():
                holding.discard(rank)
                outcome = self._outcomes.pop(rank)
                self._on_outcomes({rank: answer and large_results.with_result(outcome, answer)})
            self._changed.set()

        if holding and self._all_returned() and not self._epoch_end.done():
            release = large_results.release(request, wanted)
            self._rank_futures += self._ranks.execute(self._epoch, [*holding], release, on_released)
            await self._wait_until(lambda: not holding or self._epoch_end.done())
        self._failed |= bool(holding)

    async def _report_success(self) -> bool:
        """Return the ranks' values to the caller, or an error if an operation is unpaired."""
        if unpaired := self._unpaired():
            self._out_of_step = "nothing may pair with a later call"
            self._hold(policy.unpaired_result(unpaired))
            await self._abandon_epoch(f"in a call, {unpaired.what}")
            return False
        outcomes = [self._outcomes[rank] for rank in self._called_ranks]
        if unpaired := self._check_links([use for outcome in outcomes for use in outcome.links]):
            self._ranks.interrupt(self._epoch)
            note = "The link forms again, with a new process group."
            self._set_result(losses.with_note(policy.unpaired_result(unpaired), note))
            return False
        values = tuple(outcome.reply.result for outcome in outcomes)
        too_large = large_results.refusal(self._outcomes)
        self._set_result(too_large or CallResult(ResultKind.DONE, values=values))
        # If a rank does not count its collectives, unequal numbers of operations may be harmless
        # sends or an unpaired collective, so the communicator cannot be trusted.
        if not all(outcome.counted for outcome in outcomes) and (why := self._why_out_of_step()):
            await self._abandon_epoch(f"a call returned, but {why}")
        return True

    async def _report_failure(self) -> None:
        """Wait for the root cause of the failure, and make that the caller's error."""
        timeouts = self._timeouts
        await self._wait_until(
            lambda: self._cause_known or bool(self._dead_ranks) or self._nothing_to_wait_for(),
            timeouts.peer_error,
        )
        await self._wait_until(self._nothing_to_wait_for, timeouts.grace)
        if self._dead_ranks or not self._cause_known:
            # The role's diagnosis may say more than the ranks' errors.
            await self._wait_until(
                self._result_or_epoch_done,
                timeouts.rank_death if self._dead_ranks else timeouts.grace,
            )
        if self._future.done():
            return
        if running := set(self.unfinished_ranks()) - self._dead_ranks:
            await self._read_output(sorted(running), timeouts.output_timeout)
        raised = policy.raised_by_rank(self._outcomes)
        epoch_end = self._epoch_end.result() if self._epoch_end.done() else None
        if epoch_end and (epoch_end.state_lost or epoch_end.failure or not self._cause_known):
            self._set_result(policy.epoch_ended_result(epoch_end))
        elif self._dead_ranks:
            message = f"{name_ranks(self._dead_ranks)} stopped answering during this call"
            self._hold(CallResult(ResultKind.RAISED, message, min(self._dead_ranks)))
        elif raised:
            self._hold(policy.root_cause_result(raised, self._formation))
        else:
            self._hold(CallResult(ResultKind.UNAVAILABLE, "the call was interrupted on the ranks"))

    async def _clean_up(self, request: Request, unwind_seconds: float) -> None:
        """After a failure, stop the other ranks, and abandon the epoch unless all are in step."""
        linked = any(outcome.linked for outcome in self._outcomes.values())
        if (linked or not self._all_returned()) and not self._epoch_end.done():
            self._ranks.interrupt(self._epoch)
            # A rank that is ahead of one that has returned is not worth waiting for.
            for rank in self.unfinished_ranks()[:_RANKS_ASKED] if self._outcomes else ():
                self._rank_futures.append(asyncio.create_task(self._check_if_ahead(rank)))
            await self._wait_until(
                lambda: self._all_returned() or self._epoch_end.done() or bool(self._ahead),
                unwind_seconds,
            )
        why = self._ahead or self._why_out_of_step()
        if self._gpu_busy_ranks() and not why and not self._epoch_end.done():
            self._resume(request)
            await self._wait_until(
                lambda: self._all_returned() or self._epoch_end.done(), self._timeouts.gpu_drain
            )
            why = self._why_out_of_step()
        if not why and (busy := self._gpu_busy_ranks()):
            why = f"the work on the GPUs of {name_ranks(busy)} did not end"
        if self._dead_ranks:  # Abandoning now would hide the failure from the role's diagnosis.
            await self._wait_until(self._epoch_end.done, self._timeouts.rank_death)
        if why and not self._epoch_end.done():
            self._out_of_step = why
            answered = self._future.done() and not self._future.cancelled()
            result = self._error or (self._future.result() if answered else None)
            await self._abandon_epoch(f"{policy.how_it_failed(result)}, and {why}")

    async def _check_if_ahead(self, rank: int) -> None:
        with contextlib.suppress(Exception):
            begun = await self._ranks.collectives_begun(self._epoch, rank)
            self._ahead = self._ahead or policy.why_ahead(rank, begun, self._outcomes)
            self._changed.set()

    async def _abandon_epoch(self, cause: str) -> None:
        if not self._epoch_end.done():
            self._ranks.abandon(self._epoch, cause)
            await self._wait_until(self._epoch_end.done)

    async def _await_keeping(self) -> None:
        """Only the next formation shows whether all ranks could keep their process groups."""
        if self._future.done() or not self._epoch_end.done():
            return
        if (ended := self._epoch_end.result()).may_keep_groups and not ended.state_lost:
            with contextlib.suppress(asyncio.TimeoutError, RoleUnavailable):
                formation = await asyncio.wait_for(self._ranks.formed(), self._timeouts.formation)
                self._keeping = formation.keeping

    def _hold(self, error: CallResult) -> None:
        """Report the error at the end of the clean-up, or if that takes too long, before."""
        self._error = error
        if self._timeouts.losses:
            loop = asyncio.get_running_loop()
            self._error_timer = loop.call_later(self._timeouts.losses, self.report_error)
        else:
            self.report_error()

    def _set_result(self, result: CallResult) -> None:
        if not self._future.done():
            self._future.set_result(result)

    def _start_polling_output(self) -> None:
        self._output_task = asyncio.create_task(self._poll_output())

    async def _poll_output(self) -> None:
        """Reads slow down gradually while the ranks are silent, so a first line comes soon."""
        silence = 0.0
        while not self._result_or_epoch_done():
            before = self._output.offsets(self._called_ranks)
            await self._read_output(self.unfinished_ranks(), timeout=None)
            if self._output.offsets(self._called_ranks) != before:
                silence = 0.0
            interval = max(self._output_interval, min(silence / 2, self._timeouts.silent_interval))
            silence += interval
            await asyncio.sleep(interval)

    async def _read_output(self, ranks: Sequence[int], timeout: float | None) -> None:
        with contextlib.suppress(Exception):  # A failed read must not fail the call.
            reading = self._ranks.printed(self._epoch, self._output.offsets(ranks))
            for rank, chunk in (await asyncio.wait_for(reading, timeout)).items():
                self._output.add(rank, chunk)

    def _on_outcomes(self, outcomes: Mapping[int, RankOutcome | None]) -> None:
        self._why = None
        for rank, outcome in outcomes.items():
            if outcome is None:
                self._dead_ranks.add(rank)
                self._failed = True
                continue
            self._outcomes[rank] = outcome
            reply = outcome.reply
            self._failed |= reply is None or reply.result is None
            self._cause_known |= bool(reply and reply.raised and not reply.raised.peer_error)
            self._output.add(rank, outcome.printed)
        if self._failed or self._all_returned():
            self._changed.set()

    def _unpaired(self) -> pairing.Unpaired | None:
        return pairing.in_role(self._outcomes, self._formation.world_size)

    def _why_out_of_step(self) -> str:
        if self._why is None:
            world_size = self._formation.world_size
            self._why = policy.why_out_of_step(self._outcomes, self._called_ranks, world_size)
        return self._why

    def _gpu_busy_ranks(self) -> list[int]:
        return [rank for rank, outcome in self._outcomes.items() if outcome.gpu_busy]

    def _succeeded(self) -> bool:
        return self._all_returned() and not self._failed

    def _failed_or_finished(self) -> bool:
        return self._failed or self._nothing_to_wait_for()

    def _all_returned(self) -> bool:
        return len(self._outcomes) + len(self._dead_ranks) == len(self._called_ranks)

    def _result_or_epoch_done(self) -> bool:
        """Whether the call has a result or was cancelled, or its epoch has ended."""
        return self._future.done() or self._epoch_end.done()

    def _nothing_to_wait_for(self) -> bool:
        return self._all_returned() or self._result_or_epoch_done()

    def _wake(self, _: object) -> None:
        self._changed.set()

    async def _wait_until(
        self, condition: Callable[[], bool], timeout: float | None = None
    ) -> None:
        """Wait for `condition`. On timeout, return without raising."""

        async def wait() -> None:
            while not condition():
                self._changed.clear()
                await self._changed.wait()

        with contextlib.suppress(asyncio.TimeoutError):
            await (wait() if timeout is None else asyncio.wait_for(wait(), timeout))
