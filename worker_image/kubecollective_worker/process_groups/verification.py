"""The collectives whose values must be right before a group is Ready."""

from __future__ import annotations

import statistics
import time
from collections.abc import Hashable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from kubecollective_worker import backends
from kubecollective_worker.backends import Backend, cuda
from kubecollective_worker.backends.recorder import Counts
from kubecollective_worker.contracts.errors import FormationError
from kubecollective_worker.contracts.protocol import WRONG_VALUES, VerificationReport

_REPEATS = 5
#: NCCL's watchdog records the end of a collective within a second.
_RECORD_SECONDS = 5.0
_BANDWIDTH_BYTES = {"cpu": 1 << 20, "cuda": 64 << 20}


def check_values(group: Any, device: Any, epoch: int) -> None:
    """Check the values of an all-reduce and a broadcast, and the order of an all-gather.

    Every value depends on the rank and on the epoch, so a missing, doubled, misplaced or stale
    rank changes the result.
    """
    rank, size = group.rank(), group.size()
    scale = torch.arange(1, 9, dtype=torch.int64, device=device)
    total = scale * (rank + 1) + epoch
    dist.all_reduce(total, group=group)
    expect(group, "all-reduce", total, scale * (size * (size + 1) // 2) + epoch * size)

    # NCCL connects its ring on first use, and a rank that waits there has no timeout or record.
    sent = scale * (rank + 1) + epoch
    dist.broadcast(sent, group_src=0, group=group)
    expect(group, "broadcast", sent, scale + epoch)

    own = torch.tensor([epoch * size + rank], device=device)
    gathered = torch.full((size, 1), -1, device=device)
    work = dist.all_gather(list(gathered), own, group=group, async_op=True)
    work.wait()
    expect(
        group, "all-gather", gathered.flatten(), torch.arange(size, device=device) + epoch * size
    )
    work.is_completed()  # Asking makes nccl2 record the end now, so `was_counted` need not wait.


def was_counted(backend: Backend, before: Mapping[Hashable, Counts]) -> bool:
    """Whether the backend has counted both the start and the end of a collective since `before`."""
    deadline = time.monotonic() + _RECORD_SECONDS
    while moved := [now for key, now in backend.counts().items() if now != before.get(key)]:
        if any(counts.ended >= counts.begun for counts in moved):
            return True
        if time.monotonic() > deadline:
            break
        time.sleep(0.002)
    return False


def expect(group: Any, collective: str, got: Any, wanted: Any) -> None:
    """Raise unless the values are right. A collective that was aborted has delivered none."""
    if torch.equal(got, wanted):
        return
    if aborted := next(filter(None, (backend.error(group) for backend in backends.ALL)), ""):
        raise FormationError("VerificationFailed", f"the {collective} failed: {aborted}")
    wrong = got != wanted
    index = int(wrong.byte().argmax())
    raise FormationError(
        WRONG_VALUES,
        f"the {collective} gave {got[index].item()} at index {index}, not {wanted[index].item()} "
        f"({int(wrong.sum())} of {len(got)} values are wrong)",
    )


def all_reduce_seconds(group: Any, device: Any, size: int, repeats: int = _REPEATS) -> float:
    """The median time of an all-reduce of `size` bytes, whose values are checked."""
    values = torch.empty(max(1, size // 4), dtype=torch.float32, device=device)
    wanted = values.new_full((1,), group.size()).expand_as(values)
    times = []
    for _ in range(repeats):
        values.fill_(1)
        synchronize(device)
        start = time.perf_counter()
        dist.all_reduce(values, group=group)
        synchronize(device)
        times.append(time.perf_counter() - start)
        expect(group, "all-reduce", values, wanted)
    return statistics.median(times)


def bus_bandwidth(size: int, seconds: float, world_size: int) -> int:
    """Bytes per second of an all-reduce, as nccl-tests defines it."""
    return round(size / seconds * 2 * (world_size - 1) / world_size)


def measure(group: Any, device: Any, first_collective_seconds: float) -> VerificationReport:
    size = _BANDWIDTH_BYTES[device.type]
    return VerificationReport(
        first_collective_seconds=first_collective_seconds,
        latency_seconds=all_reduce_seconds(group, device, 4),
        bus_bandwidth=bus_bandwidth(size, all_reduce_seconds(group, device, size), group.size()),
    )


def synchronize(device: Any) -> None:
    if device.index is not None:
        cuda.synchronize(device.index)
