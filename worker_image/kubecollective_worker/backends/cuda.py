"""The runtime's CUDA calls, except those in `ray_backend`. A rank on any backend may own GPUs.

A process holds no GPU memory until `bind`, so a standby may import all of this.
"""

from __future__ import annotations

from typing import Any


def why_unavailable() -> str:
    """Why this process can use no GPU, or nothing if it can."""
    import torch

    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        return str(error)
    return ""


def count() -> int:
    import torch

    return int(torch.cuda.device_count()) if torch.cuda.is_available() else 0


def current() -> int:
    import torch

    return int(torch.cuda.current_device())


def bind(index: int) -> Any:
    """Make a GPU the current one of this thread, and return its device."""
    import torch

    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def in_use(index: int) -> bool:
    """Whether this process has a context on a GPU. Asking makes none, which would take memory."""
    import torch

    return bool(torch.cuda.is_initialized() and torch._C._cuda_hasPrimaryContext(index))


def synchronize(index: int) -> None:
    """Wait for all work on a GPU. No signal ends the wait. Raises if a kernel has failed."""
    import torch

    torch.cuda.synchronize(index)


def release_memory() -> None:
    import torch

    torch.cuda.empty_cache()


def describe(index: int) -> dict[str, str]:
    """The GPU's model, and the versions of CUDA and NCCL."""
    import torch

    return {
        "device": torch.cuda.get_device_name(index),
        "cuda": torch.version.cuda,
        "nccl": ".".join(map(str, torch.cuda.nccl.version())),
    }
