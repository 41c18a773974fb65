"""Prints each measure beside its baseline and its target. A miss is reported, and is no error."""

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
    found = f"{_summary(ours)}; {baseline} {_summary(theirs)}; ratio {ratio:.3g}"
    if at_most is None:
        print(f"       {measure}: {found} (no target)", flush=True)
    else:
        verdict(measure, found, f"at most {at_most:.3g}", ratio <= at_most)


def bound(measure: str, ours: Sequence[float], at_most: float) -> None:
    verdict(measure, _summary(ours), f"at most {seconds(at_most)}", max(ours) <= at_most)


def verdict(measure: str, found: str, target: str, met: bool) -> None:
    print(f"{'met   ' if met else 'MISSED'} {measure}: {found} (target: {target})", flush=True)


def _summary(values: Sequence[float]) -> str:
    spread = f" [{seconds(min(values))} to {seconds(max(values))}, n={len(values)}]"
    return seconds(statistics.median(values)) + (spread if len(values) > 1 else "")
