"""The collectives whose values must be right before a group is Ready."""

from __future__ import annotations

import statistics
import time
from typing import Any

import torch
import torch.distributed as dist

from kubecollective_worker.protocol import Verification
from kubecollective_worker.rank.errors import FormationError

_REPEATS = 5
_BANDWIDTH_BYTES = {"cpu": 1 << 20, "cuda": 64 << 20}


def check_values(group: Any, device: Any, epoch: int) -> None:
    """Check the values of an all-reduce and the order of an all-gather.

    Every value depends on the rank and on the epoch, so a missing, doubled, misplaced or stale
    rank changes the result.
    """
    rank, size = group.rank(), group.size()
    scale = torch.arange(1, 9, dtype=torch.int64, device=device)
    total = scale * (rank + 1) + epoch
    dist.all_reduce(total, group=group)
    expect("all-reduce", total, scale * (size * (size + 1) // 2) + epoch * size)

    own = torch.tensor([epoch * size + rank], device=device)
    gathered = torch.full((size, 1), -1, device=device)
    dist.all_gather(list(gathered), own, group=group)
    expect("all-gather", gathered.flatten(), torch.arange(size, device=device) + epoch * size)


def expect(collective: str, got: Any, wanted: Any) -> None:
    if not torch.equal(got, wanted):
        index = int((got != wanted).nonzero()[0])
        raise FormationError(
            "VerificationFailed",
            f"the {collective} gave {int(got[index])} at index {index}, not {int(wanted[index])}",
        )


def all_reduce_seconds(group: Any, device: Any, size: int, repeats: int = _REPEATS) -> float:
    """The median time of an all-reduce of `size` bytes, whose values are checked."""
    values = torch.empty(max(1, size // 4), dtype=torch.float32, device=device)
    times = []
    for _ in range(repeats):
        values.fill_(1)
        synchronize(device)
        start = time.perf_counter()
        dist.all_reduce(values, group=group)
        synchronize(device)
        times.append(time.perf_counter() - start)
    expect("all-reduce", values, torch.full_like(values, group.size()))
    return statistics.median(times)


def bus_bandwidth(size: int, seconds: float, world_size: int) -> int:
    """Bytes per second of an all-reduce, as nccl-tests defines it."""
    return round(size / seconds * 2 * (world_size - 1) / world_size)


def measure(group: Any, device: Any, first_collective_seconds: float) -> Verification:
    size = _BANDWIDTH_BYTES[device.type]
    return Verification(
        first_collective_seconds=first_collective_seconds,
        latency_seconds=all_reduce_seconds(group, device, 4),
        bus_bandwidth=bus_bandwidth(size, all_reduce_seconds(group, device, size), group.size()),
    )


def synchronize(device: Any) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
