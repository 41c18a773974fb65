"""`make soak`: injects random faults into a group that makes checked all-reduces."""

import argparse
import collections
import contextlib
import functools
import random
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any, TypeVar

import kubecollective as kc
from bench import report, soak_memory, soak_ranks
from bench.soak_ranks import Fault
from hack.cluster import running_cluster
from hack.groups import applied, on_each_node

T = TypeVar("T")

PODS, RANKS_PER_POD = 2, 2
#: How often each kind of fault is injected, relative to the others. The slow ones are rarer.
WEIGHTS = {
    "kill": 20,
    "kill two": 5,
    "crash": 8,
    "raise": 30,
    "skip": 10,
    "wrong size": 5,
    "stop": 2,
    "reset": 2,
    "delete pod": 1,
}
#: A step that takes longer than this is a hang.
TIMEOUT_SECONDS = 120
#: A step's own timeout gets this long to expire first, because its message says more.
_GRACE_SECONDS = 2

#: The kinds of finding. Any finding fails the soak.
WRONG, HANG, UNNOTICED, ERROR = "wrong results", "hangs", "unnoticed faults", "other errors"


def random_faults(count: int, world_size: int, seed: int) -> list[Fault]:
    chance = random.Random(seed)
    return [
        Fault(
            kind,
            tuple(chance.sample(range(world_size), 2 if kind == "kill two" else 1)),
            chance.randrange(soak_ranks.STEPS),
        )
        for kind in chance.choices(list(WEIGHTS), list(WEIGHTS.values()), k=count)
    ]


@dataclass
class Soak:
    """One run of faults against a group with one warm role."""

    connect: Callable[[], kc.Group]
    #: Deletes the pod that holds a rank.
    delete_pod: Callable[[int], object]
    #: Returns the KiB of the processes that outlive the faults.
    memory: Callable[[], int]
    timeout: float = TIMEOUT_SECONDS
    findings: collections.Counter[str] = field(default_factory=collections.Counter, init=False)
    _completed: int = field(default=0, init=False)
    _early: int | None = field(default=None, init=False)
    _late: int | None = field(default=None, init=False)

    def run(self, faults: Sequence[Fault]) -> int:
        """Inject the faults, print the verdict whatever happens, and return the exit status."""
        try:
            if group := self._step("waiting for Ready", self.connect):
                with contextlib.closing(group):
                    self._inject_all(group, faults)
        finally:
            met = self._print_verdict(len(faults))
        return 0 if met else 1

    def _inject_all(self, group: kc.Group, faults: Sequence[Fault]) -> None:
        if not self._take_records(group):  # This creates the files.
            return
        for number, fault in enumerate(faults):
            if number == len(faults) // 4:
                self._early = self._step("measuring memory", self.memory)
            start = time.monotonic()
            self._step(f"the fault {fault.kind!r}", functools.partial(self._inject, group, fault))
            self._step("the clean call", lambda: _after_fault(lambda: self._reduce(group, None)))
            if not (records := self._take_records(group)):
                return  # The group takes no calls, so each further fault would only time out.
            self._check_records(records, fault)
            self._completed += 1
            print(f"{number + 1:4} {fault.kind:12}{time.monotonic() - start:5.1f} s", flush=True)
        self._late = self._step("measuring memory", self.memory)

    def _inject(self, group: kc.Group, fault: Fault) -> None:
        if fault.kind == "reset":
            group.reset(timeout=self.timeout)
        elif fault.kind == "delete pod":
            self.delete_pod(fault.ranks[0])
        else:
            with contextlib.suppress(kc.RankError, kc.GroupReformed):
                self._reduce(group, fault)
                self._count(UNNOTICED, f"a call returned in spite of {fault}")

    def _reduce(self, group: kc.Group, fault: Fault | None) -> None:
        salt = random.randrange(1, 1 << 40)
        results = group.run(soak_ranks.all_reduces, salt, fault, timeout=self.timeout)
        if set(results) != {salt}:
            self._count(WRONG, f"a call returned {results}, and not {salt} from every rank")

    def _take_records(self, group: kc.Group) -> list[list[str] | None] | None:
        take = functools.partial(group.run, soak_ranks.take_records, timeout=self.timeout)
        return self._step("reading the ranks' records", lambda: _after_fault(take))

    def _check_records(self, records: Sequence[list[str] | None], fault: Fault) -> None:
        lines = [line for of_rank in records for line in of_rank or ()]
        for line in lines:
            if line != soak_ranks.INJECTED:
                self._count(WRONG, line)
        if None in records and fault.kind != "delete pod":
            self._count(ERROR, f"the records of rank {records.index(None)} were lost")
        # Otherwise a call that failed for another reason would pass for a fault that was survived.
        if soak_ranks.INJECTED not in lines and fault.kind not in ("reset", "delete pod"):
            self._count(ERROR, f"no rank injected {fault}")

    def _step(self, name: str, action: Callable[[], T]) -> T | None:
        """Return the action's result, or count its hang or its error and return None.

        It runs in a thread, so that a hang is counted even where the action's own timeout fails.
        """
        future: Future[T] = Future()

        def work() -> None:
            try:
                future.set_result(action())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        if not wait([future], self.timeout + _GRACE_SECONDS).done:
            self._count(HANG, f"{name} did not end in {self.timeout:g} s")
        elif error := future.exception():
            self._count(HANG if isinstance(error, TimeoutError) else ERROR, f"{name}: {error!r}")
        else:
            return future.result()
        return None

    def _count(self, kind: str, message: str) -> None:
        self.findings[kind] += 1
        print(f"     {kind}: {message}", flush=True)

    def _print_verdict(self, planned: int) -> bool:
        counts = [f"{self.findings[kind]} {kind}" for kind in (WRONG, HANG, UNNOTICED, ERROR)]
        memory = "memory not measured"
        if self._early and self._late:
            memory = f"{self._early >> 10} to {self._late >> 10} MiB"
        met = (
            self._completed == planned
            and not self.findings
            and soak_memory.is_flat(self._early, self._late)
        )
        measure = f"{self._completed} of {planned} faults"
        report.verdict(measure, ", ".join([*counts, memory]), "no finding, flat memory", met)
        return met


def _after_fault(call: Callable[[], T]) -> T:
    """Make a call, and once more if it only reports that the ranks lost their state."""
    with contextlib.suppress(kc.GroupReformed):
        return call()
    return call()


def main() -> None:
    parser = argparse.ArgumentParser(prog="make soak ARGS=...", description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    spec: dict[str, Any] = {
        "workers": [on_each_node({"replicas": PODS, "ranksPerPod": RANKS_PER_POD})],
        "recovery": {"maxRestarts": 10 * options.faults, "hangTimeoutSeconds": 1},
    }

    def delete_pod(rank: int) -> None:
        pods = group.wait_ready(timeout=TIMEOUT_SECONDS).workers[0].pods
        group.kubectl("delete", "pod", pods[rank // RANKS_PER_POD].name)

    with (
        running_cluster() as cluster,
        cluster.namespace("soak") as namespace,
        applied(cluster, namespace, "soak", spec) as group,
    ):
        soak = Soak(
            connect=lambda: kc.connect("soak", namespace, timeout=TIMEOUT_SECONDS, output=None),
            delete_pod=delete_pod,
            memory=lambda: soak_memory.kibibytes(group, TIMEOUT_SECONDS),
        )
        status = soak.run(random_faults(options.faults, PODS * RANKS_PER_POD, options.seed))
    sys.exit(status)


if __name__ == "__main__":
    main()
