"""The Ray actor of one rank of a CollectiveGroup: `RankCore`, plus its log, links and probe.

Its main thread runs each step of a formation and all of the user's work, one at a time, as a
script's would. The agent reaches it meanwhile through the probe's threads. The coordinator imports
this module, so torch is imported only in `start`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping

from kubecollective_worker import backends
from kubecollective_worker.backends import recorder
from kubecollective_worker.contracts.calls import Keeping, RankOutcome, Request
from kubecollective_worker.contracts.errors import FormationError, Interrupted
from kubecollective_worker.contracts.protocol import DesiredRole
from kubecollective_worker.contracts.ranks import Address, RankInfo
from kubecollective_worker.contracts.snapshots import SNAPSHOTS_VARIABLE
from kubecollective_worker.contracts.verification import RankVerification
from kubecollective_worker.fabric import qualification
from kubecollective_worker.fabric.findings import SlowNode
from kubecollective_worker.host import environment, orphans, rundir
from kubecollective_worker.process_groups import gpus
from kubecollective_worker.rank import debugger, output, torchrun
from kubecollective_worker.rank.packages import RankPackages
from kubecollective_worker.rank.reservation import Reservation
from kubecollective_worker.rank.training.tracker import of_process

#: How long `leave` waits to learn whether a GPU has failed. One that has says so at once.
_GPU_PROBE_SECONDS = 0.1


class Rank:
    def __init__(self, role: DesiredRole) -> None:
        self._role = role
        self._backend = backends.named(role.backend)
        #: The number of the latest call, and where its output begins in the log.
        self._latest_call = (0, 0)
        self._started = False
        self._rank = 0

    def start(self) -> int:
        """Import torch, if that is not done yet, and return the process id."""
        if self._started:
            return os.getpid()
        orphans.keep_own_descendants()
        self._log = output.redirect_to_log()
        self._set_environment()
        self._packages = RankPackages()
        self._steps = of_process()
        with _failing_as("NoTorch"), _hidden_from_garbage_collector():
            from kubecollective_worker.process_groups import (
                optimizer_steps,
                progress,
                store,
                timeouts,
            )
            from kubecollective_worker.rank import collectives, core, executor, links, probe
            from kubecollective_worker.rank.training import torch_hooks

        if (code := rundir.submitted_code()).exists():  # The role's actor class may be in it.
            sys.path.append(str(code))
        self._progress, self._store, self._timeouts = progress, store, timeouts
        timeouts.lift_new_groups(lambda group: self._may_lift() and timeouts.is_default(group))
        torch_hooks.install(self._steps)
        optimizer_steps.install()
        reservation = Reservation(self._wait_for_gpus)
        self._links = links.RankLinks(reservation)
        tracker = collectives.CallCollectives(check_links=self._links.check)
        self._core = core.RankCore(
            executor.Executor(tracker, self._role.actor, links=self._links.get),
            reservation=reservation,
        )
        self._core.standalone = not self._role.default_process_group
        probe.serve(
            {
                "pending": self._pending,
                "end": self._end,
                "interrupt": self._core.interrupt,
                "collectives_begun": lambda: {"result": self._core.collectives_begun()},
                "call": lambda: self._latest_call,
                **self._links.handlers(),
            }
        )
        self._started = True
        return os.getpid()

    def open_store(self, info: RankInfo) -> Address:
        with _failing_as("RendezvousFailed"):
            return self._core.open_store(info)

    def join(self, info: RankInfo, master: Address, timeout: float) -> None:
        with _failing_as("RendezvousFailed", self._backend.known_obstacle):
            with self._timeouts.unlifted():
                self._core.join(info, master, timeout)
            self._rank = info.rank
            self._store.use_for_rendezvous(info.host)
            if self._core.standalone:
                self._progress.track_standalone(self._core.prepare(info).group)
            else:
                environment.update(torchrun.identity(info, master))

    def verify(self, info: RankInfo, measure: bool) -> RankVerification:
        with _failing_as("VerificationFailed", self._backend.known_obstacle):
            measured = self._core.verify(info, measure)
            chosen = self._core.prepare(info).transport
            return RankVerification({chosen} if chosen else self._backend.transports(), measured)

    def qualify(self, info: RankInfo, nodes: list[str], least: int) -> tuple[int, SlowNode | None]:
        """Measure the bus bandwidth, and if it is below `least`, search for a slow node."""
        with _failing_as("VerificationFailed"):
            return self._core.step(
                info, lambda own: qualification.qualify(info, own.group, own.device, nodes, least)
            )

    def enter(self, info: RankInfo, links: list[str]) -> Keeping:
        """Build the user's actor, or run its `on_formed`. `links` are those of this rank."""
        with _failing_as("ActorFailed"):
            self._packages.follow()
            self._links.belong_to(info, links)
            self._links.begin_call("", {})
            debugger.install(info)
            if self._may_lift():
                self._timeouts.lift(self._core.prepare(info).group)
            self._core.enter(info)
            return self._core.prepare(info).keeping

    def execute(
        self, epoch: int, call: int, request: Request, ended_links: Mapping[str, int]
    ) -> RankOutcome:
        """Run a call. `ended_links` has, for each link, the last epoch that is over."""
        printed = output.LogOutput(self._log)
        self._latest_call = (call, printed.origin)
        if not request.resume:
            self._packages.follow()
            self._links.begin_call(request.call_id, ended_links)
        with self._steps.in_call(self._rank):
            outcome = self._core.execute(epoch, call, request, printed)
        uses = self._links.uses()
        linked = self._links.used or any(use.tally.used for use in uses)
        return dataclasses.replace(outcome, linked=linked, links=uses)

    def leave(self, epoch: int) -> None:
        """Destroy the communicator of this epoch or an earlier one. Raises if a GPU has failed."""
        if self._started and (info := self._core.leave(epoch)):
            self._progress.track_standalone(None)
            gpus.wait(info, _GPU_PROBE_SECONDS)

    def _set_environment(self) -> None:
        """Set what torch and the backends read when they are loaded."""
        # Ray has limited the threads to the actor's share of CPUs, which is none.
        os.environ.pop("OMP_NUM_THREADS", None)
        inherited = rundir.container_environment()
        if "OMP_NUM_THREADS" in inherited:
            environment.update({"OMP_NUM_THREADS": inherited["OMP_NUM_THREADS"]})
        defaults = torchrun.defaults(self._role.ranks_per_pod) | recorder.variables()
        for backend in backends.ALL:  # A link or a subgroup may have any.
            defaults |= backend.rank_variables
        environment.set_defaults(defaults)
        if self._role.snapshot_memory:
            environment.update({SNAPSHOTS_VARIABLE: "1"})
        self._backend.trace_connections(rundir.process_file(os.getpid(), "trace"))

    def _pending(self) -> dict[str, int]:
        """The groups with an unfinished collective, or none if collectives are not counted.

        A flight recorder that sees no collective end would make every rank look hung.
        """
        return self._progress.pending() if self._detects_hangs() else {}

    def _detects_hangs(self) -> bool:
        communicator = self._core.communicator
        return bool(communicator and communicator.counted)

    def _may_lift(self) -> bool:
        return self._detects_hangs() and debugger.takes_breakpoints()

    def _wait_for_gpus(self) -> None:
        if communicator := self._core.communicator:
            gpus.wait(communicator.info)

    def _end(self, epoch: int) -> None:
        """End an epoch without waiting for its step, so that the agent gets its answer at once."""
        self._core.end(epoch)
        threading.Thread(target=self._core.end_and_wait, args=(epoch,), daemon=True).start()


@contextlib.contextmanager
def _hidden_from_garbage_collector() -> Iterator[None]:
    """Spare the collector the objects that exist after this block, which live until the exit.

    Walking them again and again takes an eighth of torch's import, and lengthens every later full
    collection. None of them is the user's.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if enabled:
            gc.enable()


@contextlib.contextmanager
def _failing_as(reason: str, obstacle: Callable[[], str] = str) -> Iterator[None]:
    """Turn any error into one that the coordinator can read without torch or the user's code."""
    try:
        yield
    except FormationError:
        raise
    except (Exception, Interrupted, SystemExit) as error:
        message = f"{type(error).__name__}: {error}"
        if known := obstacle():
            message += f"\nThis may be why: {known}"
        raise FormationError(reason, message, traceback.format_exc()) from None
