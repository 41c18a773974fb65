"""Bandwidth measurements. Every rank of a role makes each call, and gets the same result."""

from __future__ import annotations

import platform
import time
from collections.abc import Sequence
from typing import Any

import ray
import torch
import torch.distributed as dist

from kubecollective_worker import backends
from kubecollective_worker.backends import cuda
from kubecollective_worker.contracts.ranks import RankInfo
from kubecollective_worker.fabric import search
from kubecollective_worker.fabric.findings import PairSpeed, SlowNode, Survey, Timing
from kubecollective_worker.process_groups import verification

#: Large enough that latency no longer counts.
LARGE_BYTES = {"cpu": 8 << 20, "cuda": 256 << 20}
#: How long a pair repeats its round trip, so that a busy CPU is not taken for a slow link.
_PAIR_SECONDS = 0.1


class FabricBenchmark:
    def __init__(self, info: RankInfo, group: Any, device: Any) -> None:
        self._info, self._group = info, group
        self._device = backends.named(info.backend).collective_device(device)
        self.large_bytes = LARGE_BYTES[self._device.type]

    def time_all_reduce(self, size: int) -> Timing:
        own = verification.all_reduce_seconds(self._group, self._device, size)
        (seconds,) = self._max_over_ranks([own])
        return Timing(size, seconds, verification.bus_bandwidth(size, seconds, self._group.size()))

    def survey(self, pod_nodes: Sequence[str]) -> Survey:
        """Measure pairs of nodes, with one rank for each, since its pods share its interfaces."""
        rank_by_node: dict[str, int] = {}
        for pod, node in enumerate(pod_nodes):
            rank_by_node.setdefault(node, pod * self._info.local_world_size)
        nodes, ranks, rounds = list(rank_by_node), list(rank_by_node.values()), 0

        def measure(pairs: Sequence[search.Pair]) -> search.Speeds:
            nonlocal rounds
            rounds += 1
            own = [self._ping_pong(ranks[a], ranks[b]) for a, b in pairs]
            return dict(zip(pairs, self._max_over_ranks(own), strict=True))

        speeds, outlier = search.search(len(nodes), measure)
        pairs = (PairSpeed((nodes[a], nodes[b]), round(speeds[a, b])) for a, b in sorted(speeds))
        slow = None
        if outlier:
            index = outlier.index
            slow = SlowNode(nodes[index], ranks[index], round(outlier.best), round(outlier.usual))
        return Survey(tuple(pairs), slow, rounds)

    def describe_platform(self) -> dict[str, Any]:
        """This rank's device and software versions. Unlike the rest, this is not a collective."""
        index = self._device.index
        return {
            "device": platform.machine(),
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "ray": ray.__version__,
            "cuda": None,
            "nccl": None,
        } | ({} if index is None else cuda.describe(index))

    def _ping_pong(self, first: int, second: int) -> float:
        """Bytes per second of the fastest round trip, on rank `first`. Other ranks return 0."""
        if self._info.rank not in (first, second):
            return 0.0
        values = torch.zeros(self.large_bytes // 4, device=self._device)
        times: list[float] = []
        while True:
            # The first rank's clock decides for both. This small trip also synchronizes them.
            again = torch.tensor([float(sum(times) < _PAIR_SECONDS)], device=self._device)
            self._round_trip(again, first, second)
            if again.item() == 1:  # The first rank sent 0, which means stop.
                break
            times.append(self._round_trip(values, first, second))
        trip = f"round trip between ranks {first} and {second}"
        verification.expect(self._group, trip, values, torch.full_like(values, len(times)))
        return 2 * self.large_bytes / min(times) if self._info.rank == first else 0.0

    def _round_trip(self, values: torch.Tensor, first: int, second: int) -> float:
        """Seconds for `values` to go to `second` and back. Both ranks end with `values` + 1."""
        start = time.perf_counter()
        if self._info.rank == first:
            dist.send(values, group_dst=second, group=self._group)
            dist.recv(values, group_src=second, group=self._group)
        else:
            dist.recv(values, group_src=first, group=self._group)
            dist.send(values.add_(1), group_dst=first, group=self._group)
        verification.synchronize(self._device)
        return time.perf_counter() - start

    def _max_over_ranks(self, own: list[float]) -> list[float]:
        values = torch.tensor(own, dtype=torch.float64, device=self._device)
        dist.all_reduce(values, op=dist.ReduceOp.MAX, group=self._group)
        return list(values.tolist())
