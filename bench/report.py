"""Prints each measure beside its baseline and its target. A miss is reported, and is no error."""

import math
import statistics
from collections.abc import Sequence


def seconds(value: float) -> str:
    return f"{value:.2f} s" if value >= 1 else f"{value * 1e3:.4g} ms"


def compare(
    measure: str,
    ours: Sequence[float],
    baseline: str,
    theirs: Sequence[float],
    at_most: float | None,
) -> None:
    ratio = statistics.median(ours) / statistics.median(theirs)
    found = f"{summary(ours)}; {baseline} {summary(theirs)}; ratio {ratio:.3g}"
    if at_most is None:
        print(f"       {measure}: {found} (no target)", flush=True)
    else:
        verdict(measure, found, f"at most {at_most:.3g}", ratio <= at_most)


def compare_in_pairs(
    measure: str, ours: Sequence[float], baseline: str, theirs: Sequence[float], at_most: float
) -> None:
    """Each pair is of about the same time. The whole 95% interval must meet the target."""
    logs = [math.log(a / b) for a, b in zip(ours, theirs, strict=True)]
    student_t = 1.96 + 2.8 / (len(logs) - 1)  # To within 1%, from six pairs on.
    mean, error = statistics.mean(logs), student_t * statistics.stdev(logs) / math.sqrt(len(logs))
    ratio, low, high = (math.exp(value) for value in (mean, mean - error, mean + error))
    found = f"{summary(ours)}; {baseline} {summary(theirs)}; ratio {ratio:.4f}"
    verdict(measure, f"{found} [{low:.4f} to {high:.4f}]", f"at most {at_most:g}", high <= at_most)


def bound(measure: str, ours: Sequence[float], at_most: float) -> None:
    verdict(measure, summary(ours), f"at most {seconds(at_most)}", max(ours) <= at_most)


def verdict(measure: str, found: str, target: str, met: bool) -> None:
    print(f"{'met   ' if met else 'MISSED'} {measure}: {found} (target: {target})", flush=True)


def summary(values: Sequence[float]) -> str:
    spread = f" [{seconds(min(values))} to {seconds(max(values))}, n={len(values)}]"
    return seconds(statistics.median(values)) + (spread if len(values) > 1 else "")
