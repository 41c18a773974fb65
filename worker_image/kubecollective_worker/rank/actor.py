"""A rank: the Ray actor that holds one seat.

Its main thread runs each step of a formation and all of the user's work, one at a time, as a
script's would. The probe's thread frees it when an epoch ends. The coordinator imports this
module, so torch is imported only in the actor.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from kubecollective_worker import torchrun
from kubecollective_worker.calls.contract import Interrupted, Outcome
from kubecollective_worker.fabric import check
from kubecollective_worker.fabric.findings import SlowNode
from kubecollective_worker.pod import logs, rundir
from kubecollective_worker.protocol import DesiredRole, Verification
from kubecollective_worker.rank.errors import FormationError
from kubecollective_worker.rank.interrupts import Interrupts
from kubecollective_worker.seat import Address, Seat

if TYPE_CHECKING:
    from kubecollective_worker.rank.communicator import Communicator

_SEVER_INTERVAL = 0.05
_SETTLE_POLLS = 25


class Rank:
    def __init__(self, role: DesiredRole) -> None:
        self._role = role
        self._interrupts = Interrupts()
        self._communicator: Communicator | None = None
        self._leaving = threading.Lock()
        #: The number of the latest call, and where its output begins in the log.
        self._call = (0, 0)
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
            for name, value in torchrun.defaults(self._role.ranks_per_pod).items():
                os.environ.setdefault(name, value)
            with _failing_as("NoTorch"):
                from kubecollective_worker.calls.executor import Executor
                from kubecollective_worker.rank import communicator, links, probe, progress

            self._new_communicator, self._progress = communicator.Communicator, progress
            self._links = links.Links()
            self._executor = Executor(
                self._role.actor, links=self._links.get, settle=self._links.settle
            )
            probe.serve(
                {
                    "end": self._end,
                    "interrupt": lambda call: self._interrupts.end(call=call),
                    "call": lambda: self._call,
                    **self._links.answers(),
                }
            )
            self._started = True
        return os.getpid()

    def open_store(self, seat: Seat) -> Address:
        with self._forming(seat, "RendezvousFailed") as communicator:
            return communicator.open_store()

    def join(self, seat: Seat, master: Address, timeout: float) -> None:
        with self._forming(seat, "RendezvousFailed") as communicator:
            communicator.join(master, timeout)
            if self._role.default_process_group:
                os.environ.update(torchrun.identity(seat, master))
            else:
                self._progress.follow(communicator.group)

    def verify(self, seat: Seat, measure: bool) -> Verification | None:
        with self._forming(seat, "VerificationFailed") as communicator:
            return communicator.verify(measure)

    def qualify(self, seat: Seat, nodes: list[str], least: int) -> tuple[int, SlowNode | None]:
        with self._forming(seat, "VerificationFailed") as communicator:
            return check.qualify(seat, communicator.group, communicator.device, nodes, least)

    def enter(self, seat: Seat, links: list[str]) -> None:
        """Build the user's actor, or tell it of the new formation."""
        with self._forming(seat, "ActorFailed") as communicator:
            self._links.belong_to(links)
            self._executor.formed(seat, communicator.device, communicator.group)

    def execute(
        self, epoch: int, call: int, request: Any, ended_links: Mapping[str, int]
    ) -> Outcome:
        if not self._communicator or self._communicator.seat.epoch != epoch:
            return Outcome(None)
        self._call = (call, os.fstat(self._log).st_size)
        self._links.begin_call(ended_links)
        before, reply = self._progress.entered(), None
        with contextlib.suppress(Interrupted), self._interrupts.allowed(epoch, call):
            reply = self._executor.execute(request)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(ValueError, OSError):
                stream.flush()
        entered = {
            name: count - before.get(name, 0)
            for name, count in self._progress.entered().items()
            if count != before.get(name, 0)
        }
        printed = logs.read_from(self._log, self._call[1])
        return Outcome(reply, printed, entered, self._links.used, self._unfinished(entered))

    def leave(self, epoch: int) -> None:
        """Destroy the communicator of this epoch or an earlier one."""
        self._interrupts.end(epoch)
        with self._leaving:
            communicator = self._communicator
            if communicator is None or communicator.seat.epoch > epoch:
                return
            self._communicator = None
        self._progress.follow(None)
        communicator.sever()
        communicator.leave()

    @contextlib.contextmanager
    def _forming(self, seat: Seat, reason: str) -> Iterator[Communicator]:
        with _failing_as(reason), self._interrupts.allowed(seat.epoch):
            if not self._communicator or self._communicator.seat != seat:
                self._communicator = self._new_communicator(
                    seat, standalone=not self._role.default_process_group
                )
            yield self._communicator

    def _unfinished(self, entered: Mapping[str, int]) -> frozenset[str]:
        """On NCCL, any: it only queues. Elsewhere, the record of an end may lag by a moment."""
        groups = frozenset(entered)
        if groups and self._role.backend != "nccl":
            for _ in range(_SETTLE_POLLS):
                if not (groups := groups.intersection(self._progress.pending())):
                    break
                time.sleep(0.002)
        return groups

    def _end(self, epoch: int) -> None:
        self._interrupts.end(epoch)
        threading.Thread(target=self._sever_until_left, args=(epoch,), daemon=True).start()

    def _sever_until_left(self, epoch: int) -> None:
        """Once is not enough: a rendezvous that is under way goes on opening connections."""
        for attempt in range(20):
            with self._leaving:
                if not self._communicator or self._communicator.seat.epoch > epoch:
                    return
                self._communicator.sever()
            time.sleep(_SEVER_INTERVAL * (attempt + 1))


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
