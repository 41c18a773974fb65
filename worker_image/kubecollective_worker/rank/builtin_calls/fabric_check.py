"""`kubectl collective check`, on a rank: times all-reduces, and measures pairs of nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kubecollective_worker.fabric.findings import Survey, Timing
from kubecollective_worker.fabric.measuring import FabricBenchmark
from kubecollective_worker.rank.context import Context

_SIZE_FACTOR = 8


def check_fabric(
    ctx: Context, pod_nodes: Sequence[str], max_bytes: int | None
) -> tuple[dict[str, Any], tuple[list[Timing], Survey] | None]:
    """Return the rank's device and versions. Rank 0 also returns the measurements."""
    fabric = FabricBenchmark(ctx.seat, ctx.group, ctx.device)
    sweep = [fabric.time_all_reduce(size) for size in sizes(max_bytes or fabric.large_bytes)]
    survey = fabric.survey(pod_nodes)
    return fabric.describe_platform(), None if ctx.rank else (sweep, survey)


def sizes(largest: int) -> list[int]:
    """The sizes in bytes of the all-reduces to time, from one float up to `largest`."""
    found = [max(4, largest - largest % 4)]
    while found[0] > 4:
        found.insert(0, max(4, found[0] // _SIZE_FACTOR // 4 * 4))
    return found
