"""The life of a rank, for both a CollectiveGroup and a group on plain Ray.

    open_store (rank 0 only) -> join -> verify -> enter -> execute, any number of times -> leave

These steps run one at a time. `interrupt` and `end` come from other threads, and unblock a step
that waits. `rank.actor` and `plain_ray.member` adapt this to their processes.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Protocol, TypeVar

from kubecollective_worker.contracts.calls import OutputChunk, RankOutcome, Reply, Request
from kubecollective_worker.contracts.errors import FormationError, Interrupted
from kubecollective_worker.contracts.protocol import MAX_LOG_TAIL, VerificationReport
from kubecollective_worker.contracts.ranks import Address, RankInfo
from kubecollective_worker.contracts.streams import unmarked
from kubecollective_worker.process_groups import origins
from kubecollective_worker.process_groups.communicator import Communicator, bind_device
from kubecollective_worker.rank.executor import Executor
from kubecollective_worker.rank.interrupts import Interrupts
from kubecollective_worker.rank.reservation import Reservation

T = TypeVar("T")

_ABORT_INTERVAL_SECONDS = 0.05


class CallOutput(Protocol):
    """What one call has printed."""

    def read(self) -> OutputChunk: ...


class RankCore:
    def __init__(
        self,
        executor: Executor,
        *,
        reservation: Reservation | None = None,
        users_process: bool = False,
    ) -> None:
        """`reservation` keeps the formation of links off the GPU while the user's code runs.

        With `users_process`, the process is the user's own actor. Nobody would replace it, and its
        other code and threads may have another current GPU.
        """
        #: From the first step of an epoch until `leave`.
        self.communicator: Communicator | None = None
        #: Whether the next communicator is made beside torch's default process group, not as it.
        self.standalone = False
        #: Held while a step runs. Hold it around a step to make more code a part of that step.
        self.step_lock = threading.RLock()
        self._executor = executor
        self._reservation = reservation
        self._users_process = users_process
        self._interrupts = Interrupts()
        #: Guards `communicator` against the threads that call `end`.
        self._communicator_lock = threading.Lock()
        #: Of the latest call that ran a function, and did not only resume one.
        self._function_output: CallOutput | None = None
        self._function_call: origins.Call | None = None

    def prepare(self, info: RankInfo) -> Communicator:
        """The communicator of this epoch. The first use creates it."""
        with self.step_lock:
            if self._interrupts.has_ended(info.epoch):
                raise Interrupted
            if self.communicator is None or self.communicator.info != info:
                self.communicator = Communicator(
                    info,
                    standalone=self.standalone,
                    keep_process=self._users_process,
                    keep_groups=not self._users_process,
                )
            elif self._users_process:
                bind_device(info)
            return self.communicator

    def step(self, info: RankInfo, work: Callable[[Communicator], T]) -> T:
        """Run one step of a formation. Raises `Interrupted` if the epoch ends."""
        with self.step_lock:
            communicator = self.prepare(info)
            return self._interrupts.run(lambda: work(communicator), info.epoch)

    def open_store(self, info: RankInfo) -> Address:
        return self.step(info, Communicator.open_store)

    def join(self, info: RankInfo, master: Address, timeout: float) -> None:
        self.step(info, lambda communicator: communicator.join(master, timeout))

    def verify(self, info: RankInfo, measure: bool) -> VerificationReport | None:
        return self.step(info, lambda communicator: communicator.verify(measure))

    def enter(self, info: RankInfo) -> None:
        """Hand the verified communicator to the user's code: build its actor, run `on_formed`."""

        def work(communicator: Communicator) -> None:
            self._begin_work()
            self._executor.formed(communicator)
            communicator.entered = True
            self._end_work()

        with origins.running(origins.Origin(origins.FORMATION)):
            self.step(info, work)

    def execute(self, epoch: int, call: int, request: Request, output: CallOutput) -> RankOutcome:
        """Run a call, and report what the sequencer needs to tell whether the ranks are in step.

        The user's errors are in the outcome. This raises only if the rank's GPU has failed.
        """

        def work() -> Reply:
            if not request.resume:
                self._begin_work()
            return self._executor.execute(request)

        with self.step_lock:
            communicator, reply = self.communicator, None
            if communicator is None or communicator.info.epoch != epoch:
                return RankOutcome(None)
            if self._users_process:
                bind_device(communicator.info)
            if not request.resume:
                self._function_output = output
                self._executor.begin(request.call_id)
            try:
                with (
                    origins.in_call(request.call_id) as running,
                    contextlib.suppress(Interrupted),
                ):
                    if not request.resume:
                        self._function_call = running
                    reply = self._interrupts.run(work, epoch, call)
            except FormationError as error:
                raise _with_output(error, self._function_output or output) from None
            # Before the tallies, which a thread that ends in between would leave short.
            threads_left = bool(self._function_call and self._function_call.background)
            outcome = self._executor.outcome(
                reply, output.read(), communicator.counted, threads_left
            )
            if not outcome.gpu_busy:
                self._end_work()
            return outcome

    def collectives_begun(self) -> dict[str, int]:
        """As `sequencing.interface.Ranks.collectives_begun`. Any thread may ask."""
        communicator = self.communicator
        return communicator.tracker.collectives_in_call() if communicator else {}

    def interrupt(self, call: int) -> None:
        """Interrupt this call, or an earlier one. A rank inside a collective stays blocked."""
        self._interrupts.end(call=call)

    def end(self, epoch: int) -> bool:
        """Interrupt the work of this epoch and of earlier ones, and abort their communicator.

        Returns whether there was such a communicator.
        """
        self._interrupts.end(epoch)
        with self._communicator_lock:
            if self.communicator is None or self.communicator.info.epoch > epoch:
                return False
            self.communicator.abort()
            return True

    def end_and_wait(self, epoch: int) -> None:
        """Repeat `end` until no step of the epoch runs: a rendezvous goes on opening sockets."""
        while self.end(epoch):
            if self.step_lock.acquire(timeout=_ABORT_INTERVAL_SECONDS):
                self.step_lock.release()
                return

    def leave(self, epoch: int) -> RankInfo | None:
        """Destroy the communicator of this epoch or an earlier one, and return its `info`."""
        self._interrupts.end(epoch)
        with self.step_lock:
            with self._communicator_lock:
                communicator = self.communicator
                if communicator is None or communicator.info.epoch > epoch:
                    return None
                self.communicator = None
            communicator.abort()
            communicator.leave()
            return communicator.info

    def _begin_work(self) -> None:
        if self._reservation:
            self._reservation.begin_work()

    def _end_work(self) -> None:
        if self._reservation:
            self._reservation.end_work()


def _with_output(error: FormationError, output: CallOutput) -> FormationError:
    """Add the end of the call's output to a GPU's error. A device-side assert prints its cause."""
    half = MAX_LOG_TAIL // 2
    printed = unmarked(output.read().data[-half:]).decode(errors="replace")
    return FormationError(error.reason, error.message, printed + error.details[-half:])
