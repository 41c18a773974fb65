"""The programs that the benchmarks run, and how to read the times that they print."""

import re
from pathlib import Path

PROGRAMS = Path(__file__).with_name("programs")


def printed_times(label: str, output: str) -> list[float]:
    """The numbers of the lines "LABEL at NUMBER", sorted. All nodes share this machine's clock."""
    return sorted(printed_in_order(label, output))


def printed_in_order(label: str, output: str) -> list[float]:
    return [float(found) for found in re.findall(rf"{label} at ([\d.]+)", output)]


def gaps_after_kills(output: str, kills: int) -> list[float]:
    """Seconds from each kill to the next all-reduce. Each kill must have its own."""
    killed, reduced = printed_times("killed", output), printed_times("reduced", output)
    if (len(killed), len(reduced)) != (kills, kills + 1):
        raise RuntimeError(
            f"Expected {kills} kills and {kills + 1} all-reduces, and the program printed "
            f"{len(killed)} and {len(reduced)}."
        )
    return [after - kill for kill, after in zip(killed, reduced[1:], strict=True)]
