"""Which GPUs a rank sees, and which one is its own.

All ranks of a pod see all of its GPUs, in the same numeric order. Giving each rank only its own
GPU slows NCCL's first all-reduce from seconds to a minute (NVIDIA/nccl issue 1749), and a permuted
order has made an all-gather silently wrong (issue 1906).
"""

from __future__ import annotations


def visible_devices(inherited: str | None, count: int) -> str:
    """`CUDA_VISIBLE_DEVICES` for a pod with `count` GPUs, given what the container has set."""
    devices = [device.strip() for device in (inherited or "").split(",") if device.strip()]
    if not devices:
        return ",".join(map(str, range(count)))
    return ",".join(sorted(devices, key=int) if all(map(str.isdigit, devices)) else devices)


def first_gpu(local_rank: int, ranks_per_pod: int, gpus_per_pod: int) -> int | None:
    """The rank's device index. Extra GPUs are split evenly; with too few, adjacent ranks share."""
    return local_rank * gpus_per_pod // ranks_per_pod if gpus_per_pod else None
