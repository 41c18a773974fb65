"""The results of a fabric check. The plugin and the coordinator read them without torch.

Released plugins unpickle these classes, so their module, names and fields must not change.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Timing:
    """The time of an all-reduce of `size` bytes on the slowest rank."""

    size: int
    seconds: float
    bus_bandwidth: int


@dataclass(frozen=True)
class PairSpeed:
    """The measured bandwidth between two nodes."""

    nodes: tuple[str, str]
    #: Bytes per second between one pod on each.
    bandwidth: int


@dataclass(frozen=True)
class SlowNode:
    """A node whose best bandwidth to any peer is far below that among the other nodes."""

    node: str
    #: The rank that took the node's measurements.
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
    """The bandwidths between pairs of nodes, and the slow node if there is one."""

    pairs: tuple[PairSpeed, ...]
    slow: SlowNode | None
    rounds: int


def rate(bytes_per_second: float) -> str:
    """Format a bandwidth, as in "1.5 GB/s"."""
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if bytes_per_second >= size:
            return f"{bytes_per_second / size:.4g} {unit}/s"
    return f"{bytes_per_second:.0f} B/s"
