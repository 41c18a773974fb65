"""Watches the imports of a waiting process, for what a later start could not undo."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterable

from kubecollective_worker.rank.preload import record

#: Starting CUDA opens the first, and starting ROCm the second. Asking NVML opens neither.
_GPU_DEVICES = ("/dev/nvidia-uvm", "/dev/kfd")


class CudaGuard:
    """Calls `stop` where torch would start CUDA, whose context takes the running job's memory."""

    def __init__(self, stop: Callable[[], object]) -> None:
        self._stop = stop
        self._originals: list[tuple[object, str, object]] = []

    def look(self) -> None:
        """Call it at each import, so that it acts as soon as torch has these functions."""
        cuda = sys.modules.get("torch.cuda")
        if self._originals or not hasattr(cuda, "_nvml_based_avail"):
            return
        # With the second, `torch.cuda.is_available` asks NVML, which does not start CUDA.
        replaced = (
            (sys.modules["torch._C"], "_cuda_init", self._stop),
            (cuda, "_nvml_based_avail", lambda: True),
        )
        for module, name, function in replaced:
            if hasattr(module, name):
                self._originals.append((module, name, getattr(module, name)))
                setattr(module, name, function)

    def remove(self) -> None:
        for module, name, original in self._originals:
            setattr(module, name, original)


def has_started_cuda() -> bool:
    """Whether anything has, with or without torch."""
    files = (f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd"))
    return any(os.path.realpath(file) in _GPU_DEVICES for file in files)


def module_files(names: Iterable[str]) -> list[str]:
    """The files of those that are imported. It does not make a lazy module load."""
    files = []
    for name in names:
        with contextlib.suppress(AttributeError, KeyError):
            files.append(object.__getattribute__(sys.modules[name], "__dict__")["__file__"])
    return [file for file in files if isinstance(file, str) and os.path.isabs(file)]


def has_native_code(names: Iterable[str]) -> bool:
    """Whether one of these is a library's extension module, which reads variables unseen."""
    own_folder = record.STANDARD_LIBRARY + "lib-dynload"
    return any(f.endswith(".so") and not f.startswith(own_folder) for f in module_files(names))


class HeldOutput:
    """Holds what the imports print, which belongs to the next start."""

    def __init__(self) -> None:
        self._streams = [(n, os.dup(n), tempfile.TemporaryFile()) for n in (1, 2)]  # noqa: SIM115
        for number, _, file in self._streams:
            os.dup2(file.fileno(), number)

    def release(self, show: bool) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):  # A library's own.
                stream.flush()
        while self._streams:
            number, original, file = self._streams.pop(0)
            os.dup2(original, number)
            os.close(original)
            with file, open(number, "wb", closefd=False) as output:
                file.seek(0)
                output.write(file.read() if show else b"")
