"""What a check of the fabric finds. The plugin and the coordinator read it without torch."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Timing:
    """An all-reduce of `size` bytes, at the pace of the slowest rank."""

    size: int
    seconds: float
    bus_bandwidth: int


@dataclass(frozen=True)
class PairSpeed:
    nodes: tuple[str, str]
    #: Bytes per second between one pod on each.
    bandwidth: int


@dataclass(frozen=True)
class SlowNode:
    node: str
    #: The rank that measured for it.
    rank: int
    bandwidth: int
    usual_bandwidth: int

    def __str__(self) -> str:
        return (
            f"{self.node} is slow: {rate(self.bandwidth)} to its best peer, "
            f"against {rate(self.usual_bandwidth)} among the others"
        )


@dataclass(frozen=True)
class Survey:
    pairs: tuple[PairSpeed, ...]
    slow: SlowNode | None
    rounds: int


def rate(bytes_per_second: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if bytes_per_second >= size:
            return f"{bytes_per_second / size:.4g} {unit}/s"
    return f"{bytes_per_second:.0f} B/s"
