"""The measurements. Every rank of a role calls each of these, and gets the same answer."""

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
#: A pair repeats its trip for so long, so that a busy CPU is not taken for a slow link.
_PAIR_SECONDS = 0.1


class Fabric:
    def __init__(self, info: RankInfo, group: Any, device: Any) -> None:
        self._seat, self._group = info, group
        self._device = backends.named(info.backend).collective_device(device)
        self.large_bytes = LARGE_BYTES[self._device.type]

    def time_all_reduce(self, size: int) -> Timing:
        own = verification.all_reduce_seconds(self._group, self._device, size)
        (seconds,) = self._greatest([own])
        return Timing(size, seconds, verification.bus_bandwidth(size, seconds, self._group.size()))

    def survey(self, pod_nodes: Sequence[str]) -> Survey:
        """Measure pairs of nodes. One pod speaks for each, because its pods share its links."""
        speakers: dict[str, int] = {}
        for pod, node in enumerate(pod_nodes):
            speakers.setdefault(node, pod * self._seat.local_world_size)
        nodes, ranks, rounds = list(speakers), list(speakers.values()), 0

        def measure(pairs: Sequence[search.Pair]) -> search.Speeds:
            nonlocal rounds
            rounds += 1
            own = [self._ping_pong(ranks[a], ranks[b]) for a, b in pairs]
            return dict(zip(pairs, self._greatest(own), strict=True))

        speeds, found = search.search(len(nodes), measure)
        pairs = (PairSpeed((nodes[a], nodes[b]), round(speeds[a, b])) for a, b in sorted(speeds))
        slow = None
        if found:
            index = found.index
            slow = SlowNode(nodes[index], ranks[index], round(found.best), round(found.usual))
        return Survey(tuple(pairs), slow, rounds)

    def equipment(self) -> dict[str, Any]:
        """This rank's own, unlike the other answers."""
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
        """Bytes per second on the best trip there and back, as `first` sees it. Others give 0."""
        if self._seat.rank not in (first, second):
            return 0.0
        values = torch.zeros(self.large_bytes // 4, device=self._device)
        times: list[float] = []
        while True:
            # The first rank's clock decides for both. This small trip also meets the peer.
            again = torch.tensor([float(sum(times) < _PAIR_SECONDS)], device=self._device)
            self._trip(again, first, second)
            if again.item() == 1:  # It left the first rank as 0.
                break
            times.append(self._trip(values, first, second))
        verification.expect("ping-pong", values, torch.full_like(values, len(times)))
        return 2 * self.large_bytes / min(times) if self._seat.rank == first else 0.0

    def _trip(self, values: torch.Tensor, first: int, second: int) -> float:
        """Seconds for the values to go there and back. Both ranks end with them raised by one."""
        start = time.perf_counter()
        if self._seat.rank == first:
            dist.send(values, group_dst=second, group=self._group)
            dist.recv(values, group_src=second, group=self._group)
        else:
            dist.recv(values, group_src=first, group=self._group)
            dist.send(values.add_(1), group_dst=first, group=self._group)
        verification.synchronize(self._device)
        return time.perf_counter() - start

    def _greatest(self, own: list[float]) -> list[float]:
        values = torch.tensor(own, dtype=torch.float64, device=self._device)
        dist.all_reduce(values, op=dist.ReduceOp.MAX, group=self._group)
        return list(values.tolist())
