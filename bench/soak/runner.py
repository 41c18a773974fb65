"""Runs a group's faults in turn, with a deadline on each step, and has each one judged."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import TypeVar

from bench.soak import checks, evidence, workload
from bench.soak.checks import Finding, Observed
from bench.soak.drivers import Driver, Trial, WrongResult
from bench.soak.faults import Fault
from bench.soak.tally import Result, Tally
from bench.soak.target import Limits, pod_of
from bench.soak.workload import Order, Record
from hack.waiting import wait_for
from kubecollective.api import GroupStatus

T = TypeVar("T")

#: A step's own timeout gets this long to expire first, because its message says more.
_GRACE_SECONDS = 2
#: Memory is judged only if the coordinator and the agents live through this many faults.
MEMORY_FAULTS = 8
_POLL_SECONDS = 0.05


@dataclass
class Soak:
    """One run of faults against one group."""

    driver: Driver
    tally: Tally
    #: Gets a folder for each fault that has a finding.
    evidence: Path
    limits: Limits = field(default_factory=Limits)
    _findings: list[Finding] = field(default_factory=list, init=False)
    #: The Ready status after the last fault.
    _ready: GroupStatus = field(default_factory=GroupStatus, init=False)
    #: When the soak first saw that status's epoch Ready.
    _ready_since: float = field(default=0.0, init=False)
    #: How many statuses, Events and records have been judged.
    _judged: tuple[int, int, int] = field(default=(0, 0, 0), init=False)

    def run(self, faults: Sequence[Fault]) -> None:
        """Deal the faults, up to the first from which the group does not recover."""
        group, timeout = faults[0].group, 2 * self.limits.step
        first = self._step("starting", lambda: self.driver.start(timeout), timeout)
        if not (first and self._wait_until_ready(first, timeout)):
            self._report_apart(f"{group}-start")
            return
        target = self.driver.target
        self._judged = (len(target.statuses()), len(target.events() or ()), 0)
        spared = len(list(takewhile(lambda f: f.kind.spares_agents_and_coordinator, faults)))
        measured = []
        for done, fault in enumerate(faults, 1):
            if not self._deal(fault):
                break
            if spared >= MEMORY_FAULTS and done in (spared // 4, spared):
                measured.append(self._step("measuring memory", target.kibibytes, self.limits.step))
                self._report_apart(f"{group}-memory")
        if spared >= MEMORY_FAULTS:
            early, late, *_ = *measured, None, None
            self.tally.memory[group] = (early, late)

    def _deal(self, fault: Fault) -> bool:
        """Inject one fault and judge it. Returns whether the group recovered."""
        driver, kind, before = self.driver, fault.kind, self._ready
        time.sleep(max(0.0, self._ready_since + driver.steady_seconds(fault) - time.time()))
        order = Order(
            *(fault.number, before.epoch, kind.action, fault.acting_ranks, fault.step),
            *(kind.second_action, fault.second_rank),
        )
        timeout = self.limits.step + (driver.target.restart_delay() if kind.outside else 0)
        pod = pod_of(fault.ranks[0], before)
        trial = Trial(fault, order, pod, len(driver.shared.records()), timeout)
        driver.shared.give(order)
        error = self._step("the fault", lambda: driver.inject(trial), timeout)
        worked = self._step("the recovery", lambda: driver.recover(trial), timeout)
        recovered = bool(worked and self._wait_until_ready(worked, timeout))
        seen = self._judge(Observed(fault, before, error=error, struck=trial.struck), recovered)
        seconds = None
        if worked and recovered:
            actions = (each.time for each in seen.records if each.kind == workload.INJECTED)
            seconds = worked.time - next(actions, trial.struck_at or worked.time)
        findings, self._findings = self._findings, []
        self.tally.add(Result(fault, seconds, findings))
        if findings:
            name = f"{fault.number:04}-{fault.group}-{kind.name.replace(' ', '-')}"
            self._save(name, findings, seen)
        return recovered

    def _wait_until_ready(self, worked: Record, timeout: float) -> bool:
        """Wait until the status has caught up with the ranks."""

        def ready() -> GroupStatus | None:
            status = self.driver.target.statuses()[-1]
            return status if self.driver.is_whole(status) and status.epoch >= worked.epoch else None

        what = f"the status to be Ready in epoch {worked.epoch}"
        status = self._step("the status", lambda: wait_for(ready, what, timeout, 0.01), timeout)
        if status and status.epoch != self._ready.epoch:
            # A job is Ready from its launch on, which comes before its ranks' first record.
            records = self.driver.shared.records(self._judged[2])
            starts = (record for record in records if record.kind == workload.STARTED)
            self._ready_since = max((start.time for start in starts), default=worked.time) + 0.1
        self._ready = status or self._ready
        return bool(status)

    def _judge(self, seen: Observed, recovered: bool) -> Observed:
        """Judge all that has come since the last fault. What is missing gets time to arrive."""
        target, deadline = self.driver.target, time.monotonic() + self.limits.report
        while True:
            statuses, events = target.statuses(), target.events()
            seen = replace(
                seen,
                statuses=statuses[self._judged[0] :],
                events=events and events[self._judged[1] :],
                records=self.driver.shared.records(self._judged[2]),
            )
            found = checks.of_recovery(seen) if recovered else []
            if not found or time.monotonic() >= deadline:
                break
            time.sleep(_POLL_SECONDS)
        self._judged = (len(statuses), len(events or ()), self._judged[2] + len(seen.records))
        self._ready = self._ready.model_copy(update={"last_failure": statuses[-1].last_failure})
        self._findings += checks.of_ranks(seen.records) + found
        return seen

    def _report_apart(self, name: str) -> None:
        """Count and keep the findings of a step that belongs to no fault."""
        findings, self._findings = self._findings, []
        self.tally.count(findings)
        if findings:
            self._save(name, findings, None)

    def _save(self, name: str, findings: Sequence[Finding], seen: Observed | None) -> None:
        def save() -> None:
            evidence.save(self.evidence / name, findings, seen, self.driver.target)

        self._step("saving the evidence", save, self.limits.step)
        failed, self._findings = self._findings, []
        self.tally.count(failed)

    def _step(self, name: str, action: Callable[[], T], timeout: float) -> T | None:
        """Return the action's result, or note its hang or its error and return None.

        It runs in a thread, so that a hang is counted even where the action's own timeout fails.
        """
        future: Future[T] = Future()

        def work() -> None:
            try:
                future.set_result(action())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        if not wait([future], timeout + _GRACE_SECONDS).done:
            self._findings.append(Finding(checks.HANG, f"{name} did not end in {timeout:g} s"))
        elif isinstance(error := future.exception(), WrongResult):
            self._findings.append(Finding(checks.WRONG, str(error)))
        elif error:
            kind = checks.HANG if isinstance(error, TimeoutError) else checks.ERROR
            self._findings.append(Finding(kind, f"{name}: {error!r}"))
        else:
            return future.result()
        return None
