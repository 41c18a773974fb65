"""Exposes tensors as contiguous host memory.

A contiguous CPU tensor is used in place. Any other (strided, conjugated, on a GPU, a subclass) is
copied to the host first, and back afterwards.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

_WRITABLE = 0x200  # PyBUF_WRITE
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_view: Callable[[int, int, int], memoryview] = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int
)(("PyMemoryView_FromMemory", ctypes.pythonapi))


class TensorStaging:
    """Host memory for one operation's tensors. The memory is valid while this object lives."""

    __slots__ = ("_keep_alive", "_outputs")

    def __init__(self) -> None:
        self._keep_alive: list[torch.Tensor] = []
        self._outputs: list[tuple[torch.Tensor, torch.Tensor]] = []

    def memory(self, tensor: Any, read: bool = True, write: bool = True) -> memoryview:
        """The tensor's bytes. If it needs a copy, `read` fills that and `write` copies it back."""
        if not (
            type(tensor) in _PLAIN
            and tensor.is_cpu
            and tensor.layout is torch.strided
            and tensor.is_contiguous()
            and not (tensor.is_conj() or tensor.is_neg())
        ):
            tensor = self._copy(tensor, read, write)
        size, address = tensor.nbytes, tensor.data_ptr()
        if not size:
            return memoryview(bytearray())
        if not address or not tensor.untyped_storage().nbytes():
            raise ValueError("the tensor's storage has been freed")
        self._keep_alive.append(tensor)
        return _view(address, size, _WRITABLE)

    def commit(self) -> None:
        """Copy the results back to the tensors that needed a copy."""
        for tensor, copy in self._outputs:
            with torch.inference_mode():  # which may write to any tensor, whatever autograd thinks
                tensor.copy_(copy)

    def _copy(self, tensor: Any, read: bool, write: bool) -> torch.Tensor:
        if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_quantized:
            raise ValueError("only dense tensors that hold data can be sent; convert it first")
        dimensions = zip(tensor.shape, tensor.stride(), strict=True)
        if write and any(size > 1 and not stride for size, stride in dimensions):
            raise ValueError("cannot write to an expanded tensor; call .contiguous() on it")
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        if read:
            copy.copy_(tensor.detach())
        if write:
            self._outputs.append((tensor, copy))
        return copy


def span(memory: memoryview) -> tuple[int, int]:
    """The addresses at which `memory` begins and ends."""
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory)) if memory else 0
    return start, start + len(memory)
