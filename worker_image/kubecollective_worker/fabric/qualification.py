"""Checks a role against `verification.minBusBandwidth`. Imports torch only when it runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kubecollective_worker.contracts.ranks import RankInfo
from kubecollective_worker.fabric.findings import SlowNode


def qualify(
    info: RankInfo, group: Any, device: Any, pod_nodes: Sequence[str], min_bandwidth: int
) -> tuple[int, SlowNode | None]:
    """Measure the bus bandwidth. If it is below `min_bandwidth`, also look for a slow node."""
    from kubecollective_worker.fabric.measuring import FabricBenchmark

    fabric = FabricBenchmark(info, group, device)
    bandwidth = fabric.time_all_reduce(fabric.large_bytes).bus_bandwidth
    return bandwidth, fabric.survey(pod_nodes).slow if bandwidth < min_bandwidth else None
