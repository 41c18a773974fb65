"""The programs that the benchmarks run, and how to read the times that they print."""

import re
from pathlib import Path

PROGRAMS = Path(__file__).with_name("programs")


def moments(label: str, output: str) -> list[float]:
    """The times that a program printed. All nodes share this machine's clock."""
    return sorted(float(found) for found in re.findall(rf"{label} at ([\d.]+)", output))


def gaps_after_kills(output: str) -> list[float]:
    sums = moments("reduced", output)
    return [min(t for t in sums if t > kill) - kill for kill in moments("killed", output)]
