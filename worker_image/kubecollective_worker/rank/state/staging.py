"""Copies tensors into a store's memory. From a GPU, that overlaps the next step.

Large tensors are copied on a side stream, which only the next optimizer's step waits for. Few
change before that. Fingerprints from before and after the copy catch any that does: that snapshot
is given up, and from then on the next step waits for that tensor.
"""

from __future__ import annotations

import functools
import mmap
import os
import weakref
from collections.abc import Mapping

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from kubecollective_worker.backends import cuda
from kubecollective_worker.rank.state import fingerprints

#: Smaller tensors, such as batch norm statistics, are not worth overlapping.
OVERLAP_BYTES = 1 << 20

#: The copies that no optimizer has been made to wait for yet.
_unawaited: weakref.WeakSet[cuda.SideCopy] = weakref.WeakSet()


class Mapped:
    """A store's buffer, mapped into this process."""

    def __init__(self, descriptor: int, writable: bool) -> None:
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE if writable else mmap.MAP_PRIVATE
        mapping = mmap.mmap(descriptor, os.fstat(descriptor).st_size, flags)
        mapping.madvise(mmap.MADV_DONTFORK)
        self.bytes = torch.frombuffer(mapping, dtype=torch.uint8)

    def pin(self, gpu: int) -> bool:
        """Returns whether that has worked. It stays pinned for as long as this object lives."""
        if is_pinned := cuda.pin(self.bytes, gpu):
            weakref.finalize(self, cuda.unpin, self.bytes, gpu).atexit = False
        return is_pinned

    def tensor(self, start: int, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        return self.bytes[start : start + shape.numel() * dtype.itemsize].view(dtype).view(shape)


class Staging:
    def __init__(
        self, pairs: Mapping[str, tuple[torch.Tensor, torch.Tensor]], changing: set[str]
    ) -> None:
        """`pairs` has destinations and sources. `changing` names those that must not overlap."""
        self._pairs, self._changing = pairs, changing
        on_gpu = {name for name, (_, source) in pairs.items() if cuda.holds(source)}
        large = {name for name in on_gpu - changing if pairs[name][1].nbytes >= OVERLAP_BYTES}
        self._before = fingerprints.of_tensors({name: pairs[name][1] for name in large})
        for name, (destination, source) in pairs.items():
            if name not in large:
                destination.copy_(source, non_blocking=name in on_gpu)
        self._copy = cuda.SideCopy([pairs[name] for name in large]) if on_gpu else None
        if self._copy:
            _hold_optimizers_back()
            _unawaited.add(self._copy)

    def finish(self) -> bool:
        """Wait on another thread. Returns whether the copies are of the state at the start."""
        if self._copy:
            self._copy.wait()
        after = fingerprints.of_tensors({name: self._pairs[name][0] for name in self._before})
        changed = {name for name, value in after.items() if value != self._before[name]}
        self._changing |= changed
        self._pairs = {}
        return not changed


@functools.cache
def _hold_optimizers_back() -> None:
    def before_step(*_: object) -> None:
        if not (torch.compiler.is_compiling() or cuda.capturing()):
            for copy in list(_unawaited):
                copy.precede_later_kernels()
            _unawaited.clear()

    register_optimizer_step_pre_hook(before_step)
