"""The runtime's CUDA calls, except those in `ray_backend`. A rank on any backend may own GPUs.

A process holds no GPU memory until `bind`, so a standby may import all of this.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar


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


def capturing() -> bool:
    """Whether this thread is capturing a CUDA graph, during which the GPU must not be queried."""
    import torch

    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def reserved_memory() -> int:
    """The bytes that torch's allocator holds on the current GPU. It does not wait for the GPU."""
    import torch

    return int(torch.cuda.memory_reserved()) if torch.cuda.is_initialized() else 0


def read_later(tensor: Any) -> Callable[[], Any]:
    """Queue a copy of one number on a GPU. The function returns it, or None until it has come."""
    import torch

    copy, copied = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record(torch.cuda.current_stream(tensor.device))
    return lambda: copy.item() if copied.query() else None


def holds(tensor: Any) -> bool:
    """Whether a tensor is on this thread's current GPU."""
    return bool(tensor.is_cuda and tensor.device.index == current())


def pin(memory: Any, index: int) -> bool:
    """Let GPUs copy into a CPU tensor in the background. Returns whether that has worked.

    Call it on a thread that runs no kernels, since a failure would be raised again by the next one.
    """
    import torch

    portable = 1
    with torch.cuda.device(index):
        return not int(
            torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), len(memory), portable)
        )


def unpin(memory: Any, index: int) -> None:
    import torch

    with torch.cuda.device(index):
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


class SideCopy:
    """Copies from the current GPU on a stream of its own, after all that is queued so far."""

    #: By GPU. torch hands out a few streams in turn, so a new one might be the script's or NCCL's.
    _streams: ClassVar[dict[int, Any]] = {}

    def __init__(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        """Each pair is a destination and a source. The sources must be kept until the end."""
        import torch

        self._index = current()
        if self._index not in self._streams:
            self._streams[self._index] = torch.cuda.Stream()
        stream = self._streams[self._index]
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for destination, source in pairs:
                destination.copy_(source, non_blocking=True)
        self._done = stream.record_event(torch.cuda.Event(blocking=True))

    def precede_later_kernels(self) -> None:
        """Have the current stream wait for the copy. The CPU does not."""
        self._done.wait()

    def wait(self) -> None:
        """Any thread may call it."""
        import torch

        with torch.cuda.device(self._index):
            self._done.synchronize()
