"""A rank: the Ray actor that holds one seat.

Its main thread runs each step of a formation and all of the user's work, one at a time, as a
script's would. The probe's thread frees it when an epoch ends. The coordinator imports this
module, so torch is imported only in the actor.
"""

from __future__ import annotations

import contextlib
import dataclasses
import faulthandler
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from kubecollective_worker import backends
from kubecollective_worker.backends import recorder
from kubecollective_worker.contracts.calls import OutputChunk, RankOutcome
from kubecollective_worker.contracts.errors import FormationError, Interrupted
from kubecollective_worker.contracts.protocol import MAX_LOG_TAIL, DesiredRole, VerificationReport
from kubecollective_worker.contracts.ranks import Address, RankInfo
from kubecollective_worker.fabric import qualification
from kubecollective_worker.fabric.findings import SlowNode
from kubecollective_worker.host import logs, rundir
from kubecollective_worker.process_groups import gpus
from kubecollective_worker.rank import torchrun
from kubecollective_worker.rank.interrupts import Interrupts
from kubecollective_worker.rank.reservation import Reservation

if TYPE_CHECKING:
    from kubecollective_worker.process_groups.communicator import Communicator

_ABORT_INTERVAL = 0.05
#: A GPU that has failed says so at once.
_GPU_PROBE_SECONDS = 0.1


class Rank:
    def __init__(self, role: DesiredRole) -> None:
        self._role = role
        self._backend = backends.named(role.backend)
        self._interrupts = Interrupts()
        self._reservation = Reservation(self._wait_for_gpus)
        self._communicator: Communicator | None = None
        self._leaving = threading.Lock()
        #: The number of the latest call, and where its output begins in the log.
        self._call = (0, 0)
        #: The same for the latest call that ran a function, and did not only resume one.
        self._function_output = 0
        self._started = False

    def start(self) -> int:
        """Import torch, if that is not done yet, and return the process id."""
        if not self._started:
            self._log = _redirect_output()
            # Ray has limited the threads to the actor's share of CPUs, which is none.
            os.environ.pop("OMP_NUM_THREADS", None)
            inherited = rundir.container_environment()
            if "OMP_NUM_THREADS" in inherited:
                os.environ["OMP_NUM_THREADS"] = inherited["OMP_NUM_THREADS"]
            defaults = torchrun.defaults(self._role.ranks_per_pod) | recorder.variables()
            for backend in backends.ALL:  # A link or a subgroup may have any.
                defaults |= backend.rank_variables
            for name, value in defaults.items():
                os.environ.setdefault(name, value)
            self._backend.trace_connections(rundir.process_file(os.getpid(), "trace"))
            with _failing_as("NoTorch"):
                from kubecollective_worker.process_groups import communicator, progress, store
                from kubecollective_worker.rank import links, probe
                from kubecollective_worker.rank.collectives import CallCollectives
                from kubecollective_worker.rank.executor import Executor

            self._new_communicator, self._progress = communicator.Communicator, progress
            self._store = store
            self._links = links.Links(self._reservation)
            self._executor = Executor(
                CallCollectives(check_links=self._links.check),
                self._role.actor,
                links=self._links.get,
            )
            probe.serve(
                {
                    "pending": self._pending,
                    "end": self._end,
                    "interrupt": lambda call: self._interrupts.end(call=call),
                    "call": lambda: self._call,
                    **self._links.answers(),
                }
            )
            self._started = True
        return os.getpid()

    def open_store(self, info: RankInfo) -> Address:
        with self._forming(info, "RendezvousFailed") as communicator:
            return communicator.open_store()

    def join(self, info: RankInfo, master: Address, timeout: float) -> None:
        with self._forming(info, "RendezvousFailed") as communicator:
            communicator.join(master, timeout)
            self._store.use_for_rendezvous(info.host)
            if self._role.default_process_group:
                os.environ.update(torchrun.identity(info, master))
            else:
                self._progress.follow(communicator.group)

    def verify(self, info: RankInfo, measure: bool) -> VerificationReport | None:
        with self._forming(info, "VerificationFailed") as communicator:
            measured = communicator.verify(measure)
            transports = tuple(sorted(self._backend.transports()))
            return measured and dataclasses.replace(measured, transports=transports)

    def qualify(self, info: RankInfo, nodes: list[str], least: int) -> tuple[int, SlowNode | None]:
        with self._forming(info, "VerificationFailed") as communicator:
            return qualification.qualify(
                info, communicator.group, communicator.device, nodes, least
            )

    def enter(self, info: RankInfo, links: list[str]) -> None:
        """Build the user's actor, or tell it of the new formation."""
        with self._forming(info, "ActorFailed") as communicator:
            self._links.belong_to(links)
            self._links.begin_call({})
            self._reservation.begin_work()
            self._executor.formed(info, communicator.device, communicator.group)
            self._reservation.end_work()

    def execute(
        self, epoch: int, call: int, request: Any, ended_links: Mapping[str, int]
    ) -> RankOutcome:
        communicator, reply = self._communicator, None
        if not communicator or communicator.info.epoch != epoch:
            return RankOutcome(None)
        self._call = (call, os.fstat(self._log).st_size)
        if not request.resume:
            self._function_output = self._call[1]
            self._links.begin_call(ended_links)
            self._executor.begin()
        try:
            with contextlib.suppress(Interrupted), self._interrupts.allowed(epoch, call):
                if not request.resume:
                    self._reservation.begin_work()
                reply = self._executor.execute(request)
        except FormationError as error:  # Its GPU has failed. An assert prints its own cause.
            printed = (
                self._printed(self._function_output)
                .data[-MAX_LOG_TAIL // 2 :]
                .decode(errors="replace")
            )
            details = printed + error.details[-MAX_LOG_TAIL // 2 :]
            raise FormationError(error.reason, error.message, details) from None
        outcome = self._executor.outcome(reply, self._printed(self._call[1]), communicator.counted)
        if not outcome.gpu_busy:
            self._reservation.end_work()
        return dataclasses.replace(outcome, linked=self._links.used)

    def leave(self, epoch: int) -> None:
        """Destroy the communicator of this epoch or an earlier one. Raises if a GPU has failed."""
        self._interrupts.end(epoch)
        with self._leaving:
            communicator = self._communicator
            if communicator is None or communicator.info.epoch > epoch:
                return
            self._communicator = None
        self._progress.follow(None)
        communicator.abort()
        communicator.leave()
        gpus.wait(communicator.info, _GPU_PROBE_SECONDS)

    @contextlib.contextmanager
    def _forming(self, info: RankInfo, reason: str) -> Iterator[Communicator]:
        with _failing_as(reason), self._interrupts.allowed(info.epoch):
            if not self._communicator or self._communicator.info != info:
                self._communicator = self._new_communicator(
                    info, standalone=not self._role.default_process_group
                )
            yield self._communicator

    def _printed(self, origin: int) -> OutputChunk:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(ValueError, OSError):
                stream.flush()
        return logs.read_from(self._log, origin)

    def _pending(self) -> dict[str, int]:
        """A recorder that sees no collective end would make every rank look hung."""
        communicator = self._communicator
        return self._progress.pending() if communicator and communicator.counted else {}

    def _wait_for_gpus(self) -> None:
        if communicator := self._communicator:
            gpus.wait(communicator.info)

    def _end(self, epoch: int) -> None:
        self._interrupts.end(epoch)
        threading.Thread(target=self._abort_until_left, args=(epoch,), daemon=True).start()

    def _abort_until_left(self, epoch: int) -> None:
        """Once is not enough: a rendezvous that is under way goes on opening connections."""
        for attempt in range(20):
            with self._leaving:
                if not self._communicator or self._communicator.info.epoch > epoch:
                    return
                self._communicator.abort()
            time.sleep(_ABORT_INTERVAL * (attempt + 1))


@contextlib.contextmanager
def _failing_as(reason: str) -> Iterator[None]:
    """Turn any error into one that the coordinator can read without torch or the user's code."""
    try:
        yield
    except FormationError:
        raise
    except (Exception, Interrupted, SystemExit) as error:
        message = f"{type(error).__name__}: {error}"
        raise FormationError(reason, message, traceback.format_exc()) from None


def _redirect_output() -> int:
    flags = os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
    log = os.open(rundir.process_file(os.getpid(), "log"), flags, 0o600)
    for descriptor in (1, 2):
        os.dup2(log, descriptor)
    sys.stdout = open(1, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    faulthandler.enable(2)
    return log
