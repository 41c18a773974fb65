"""Injects one fault into a warm group or a job, and waits until its ranks work again."""

import contextlib
import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import kubecollective as kc
from bench.soak import workload
from bench.soak.faults import DELETE_HEAD, KILL_COORDINATOR, KILL_OPERATOR, RESET, Fault
from bench.soak.shared_folder import SharedFolder
from bench.soak.target import Target
from bench.soak.workload import Order, Record
from hack.waiting import wait_for
from kubecollective.api import GroupStatus, PodStatus
from kubecollective_worker.coordinator.state_machine import STEADY_JOB_SECONDS, STEADY_SECONDS

_POLL_SECONDS = 0.02


class WrongResult(Exception):
    """A call returned something else than its ranks did."""


@dataclass
class Trial:
    """One fault as it is dealt."""

    fault: Fault
    order: Order
    #: The pod of the fault's first rank.
    pod: PodStatus
    #: How many records there were before it.
    since: int
    timeout: float
    #: Set by an outside action: when it began, and the worker pod that it struck.
    struck_at: float | None = None
    struck: PodStatus | None = None


def first_whole_round(records: Sequence[Record], world_size: int, after: int = 0) -> Record | None:
    """The record with which every rank has made a round in one epoch later than `after`."""
    ranks = defaultdict(set)
    for record in records:
        if record.kind == workload.ROUND and record.epoch > after:
            ranks[record.epoch].add(record.rank)
            if len(ranks[record.epoch]) == world_size:
                return record
    return None


@dataclass
class Driver:
    """Drives a job, whose ranks read each order from the shared folder."""

    target: Target
    shared: SharedFolder
    world_size: int
    spares: int = 0

    def is_whole(self, status: GroupStatus) -> bool:
        """Whether the group has grown back, and has its spares again."""
        ready = sum(spare.ready for role in status.workers for spare in role.spares or ())
        return (status.phase, status.world_size, ready) == ("Ready", self.world_size, self.spares)

    def start(self, timeout: float) -> Record:
        """Return the record of the first whole round."""
        return self._whole_round(0, 0, timeout)

    def steady_seconds(self, fault: Fault) -> float:
        """How old the epoch must be for this fault to be recovered from with no back-off."""
        return STEADY_JOB_SECONDS

    def inject(self, trial: Trial) -> kc.Error | None:
        """Return what the call with the fault raised, if there is such a call."""
        self._strike(trial)
        return None

    def recover(self, trial: Trial) -> Record:
        """Return the record of the first whole round after the fault."""
        if trial.fault.kind.outside == KILL_OPERATOR:
            return self._whole_round(len(self.shared.records()), 0, trial.timeout)
        return self._whole_round(trial.since, trial.order.epoch, trial.timeout)

    def _strike(self, trial: Trial) -> None:
        if action := trial.fault.kind.outside:
            if trial.order.action:
                self._wait(trial, "the recovery", lambda seen: _count(workload.WAITING, seen))
            trial.struck_at = time.time()
            trial.struck = self.target.strike(action, trial.pod)

    def _whole_round(self, since: int, after_epoch: int, timeout: float) -> Record:
        return wait_for(
            lambda: first_whole_round(self.shared.records(since), self.world_size, after_epoch),
            f"a round on every rank after epoch {after_epoch}",
            timeout,
            _POLL_SECONDS,
        )

    def _wait(self, trial: Trial, what: str, met: Callable[[list[Record]], object]) -> None:
        wait_for(lambda: met(self.shared.records(trial.since)), what, trial.timeout, _POLL_SECONDS)


class WarmDriver(Driver):
    """Drives a warm group: one call with the fault, and then one with none."""

    client: kc.Group

    def start(self, timeout: float) -> Record:
        self.client = self.target.connect()
        return self._clean_call(timeout, may_be_told=0)

    def steady_seconds(self, fault: Fault) -> float:
        kind = fault.kind
        return 0 if kind.only_raises or kind.only_leaves_work else STEADY_SECONDS

    def inject(self, trial: Trial) -> kc.Error | None:
        kind = trial.fault.kind
        if kind.outside == RESET:
            trial.struck_at = time.time()
            self.client.reset(timeout=trial.timeout)
            return None
        # What comes only from outside strikes a call that goes on until it is released.
        repeats = not kind.action
        salt, call = self._submit(trial.order, trial.timeout, until_released=repeats)
        try:
            if repeats:
                self._whole_round(trial.since, 0, trial.timeout)
            self._strike(trial)
        except Exception:
            self.shared.release()
            raise
        if kind.outside == KILL_OPERATOR:
            self.shared.release()
        try:
            _check_results(call.result(), salt)
            if kind.action == "stale thread":  # It sends during the next call, which is told so.
                self._clean_call(trial.timeout, may_be_told=0)
        except kc.Error as error:
            return error
        return None

    def recover(self, trial: Trial) -> Record:
        kind = trial.fault.kind
        if kind.second_action == "kill soon" and not self._replaces_all:
            self._wait(trial, "the second kill", lambda seen: _count(workload.INJECTED, seen) == 2)
        if kind.outside in (KILL_COORDINATOR, DELETE_HEAD):
            # Until the next coordinator has its ranks, a call may find the group unavailable.
            last = trial.order.epoch + bool(kind.second_action)
            self._wait(trial, "the next epoch", lambda seen: any(r.epoch > last for r in seen))
        losses = bool(kind.second_action) + bool(kind.action) * kind.ranks + kind.is_ours
        return self._clean_call(trial.timeout, may_be_told=losses)

    @property
    def _replaces_all(self) -> bool:
        return self.target.statuses()[-1].backend == "nccl"

    def _submit(
        self, order: Order, timeout: float, until_released: bool = False
    ) -> tuple[int, Future[list[Any]]]:
        salt = random.randrange(1, 1 << 40)
        return salt, self.client.submit(workload.call, salt, order, until_released, timeout=timeout)

    def _clean_call(self, timeout: float, may_be_told: int) -> Record:
        """Make a call with no fault. It may first be told of that many losses of state."""

        def call() -> Record:
            since = len(self.shared.records())
            salt, future = self._submit(Order(), timeout)
            _check_results(future.result(), salt)
            return self.shared.records(since)[-1]

        for _ in range(may_be_told):
            with contextlib.suppress(kc.GroupReformed):
                return call()
        return call()


def _count(kind: str, records: Sequence[Record]) -> int:
    return sum(record.kind == kind for record in records)


def _check_results(results: Sequence[object], salt: int) -> None:
    if set(results) != {salt}:
        raise WrongResult(f"a call returned {results}, and not {salt} from every rank")
