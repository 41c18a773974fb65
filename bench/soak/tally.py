"""Counts the faults and the findings, and prints the table and the verdict."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from bench import report
from bench.soak import checks
from bench.soak.checks import Finding
from bench.soak.faults import KINDS, Fault

#: The share by which the coordinator and the agents may grow together.
MAX_GROWTH = 0.1


def is_flat(early: int | None, late: int | None) -> bool:
    """Whether both were measured, and the growth between them is within the limit."""
    return bool(early and late and late <= early * (1 + MAX_GROWTH))


@dataclass(frozen=True)
class Result:
    fault: Fault
    #: From the injection to the next whole round. None if none came.
    seconds: float | None
    findings: Sequence[Finding]


@dataclass
class Tally:
    planned: int
    results: list[Result] = field(default_factory=list)
    findings: Counter[str] = field(default_factory=Counter)
    #: For each group, its early and its late KiB.
    memory: dict[str, tuple[int | None, int | None]] = field(default_factory=dict)

    def add(self, result: Result) -> None:
        self.results.append(result)
        took = "no recovery" if result.seconds is None else report.seconds(result.seconds)
        print(f"{result.fault.number:4} {result.fault}: {took}", flush=True)
        self.count(result.findings)

    def count(self, findings: Sequence[Finding]) -> None:
        for finding in findings:
            self.findings[finding.kind] += 1
            print(f"     {finding.kind}: {finding.message}", flush=True)

    def print_verdict(self) -> bool:
        """Print the table and the verdict, and return whether the soak has passed."""
        print("\n".join(["", *self._table(), ""]))
        found = [f"{self.findings[kind]} {kind}" for kind in checks.FINDINGS]
        for group, (early, late) in self.memory.items():
            measured = f"{early >> 10} to {late >> 10} MiB" if early and late else "not measured"
            found.append(f"{group} memory {measured}")
        recovered = sum(result.seconds is not None for result in self.results)
        flat = all(is_flat(*pair) for pair in self.memory.values())
        met = recovered == self.planned and not self.findings and flat
        measure = f"{recovered} of {self.planned} faults"
        report.verdict(measure, ", ".join(found), "no finding, flat memory", met)
        return met

    def _table(self) -> list[str]:
        by_kind = defaultdict(list)
        for result in sorted(self.results, key=lambda result: KINDS.index(result.fault.kind)):
            by_kind[result.fault.kind.name, result.fault.group].append(result)
        rows = [("Fault", "Group", "Dealt", "With findings", "Median", "Longest")]
        for (kind, group), results in by_kind.items():
            times = [result.seconds for result in results if result.seconds is not None]
            median, longest = (
                report.seconds(of(times)) if times else "" for of in (statistics.median, max)
            )
            failed = sum(bool(result.findings) for result in results)
            rows.append((kind, group, str(len(results)), str(failed), median, longest))
        return ["{:30}{:6}{:>6}{:>15}{:>11}{:>11}".format(*row) for row in rows]
