"""Converts torch, NumPy and CuPy arrays to tensors and back."""

import sys
from typing import Any, Literal

import torch

Library = Literal["torch", "torch on a GPU", "numpy", "cupy"]

_SHARED_DTYPES = "?bBhilqefdFD"  # the type codes that torch has too


def library_of(value: Any) -> Library | None:
    """The library of a plain dense array. None for any other value, which is then pickled."""
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        if value.layout is torch.strided and not (value.is_quantized or value.is_nested):
            return "torch" if value.is_cpu else "torch on a GPU" if value.is_cuda else None
        return None
    names: tuple[Library, ...] = ("numpy", "cupy")
    for name in names:
        # Import neither: if the library is not imported yet, the value cannot be its array.
        if type(value) is getattr(sys.modules.get(name), "ndarray", None):
            return name if value.dtype.char in _SHARED_DTYPES and value.dtype.isnative else None
    return None


def to_tensor(array: Any) -> torch.Tensor:
    """The array as a tensor. Do not write to it: it may share the array's memory."""
    if isinstance(array, torch.Tensor):
        return array.detach()
    # torch takes neither negative strides nor, without a warning, read-only memory.
    if not (array.flags.c_contiguous and getattr(array.flags, "writeable", True)):
        array = array.copy(order="C")
    return torch.from_dlpack(array)


def from_tensor(tensor: torch.Tensor, library: Library) -> Any:
    """Copy a tensor to a new array of `library`. A GPU array goes on this rank's GPU."""
    copy = tensor.to("cpu" if library in ("torch", "numpy") else "cuda", copy=True)
    if library == "cupy":
        import cupy

        return cupy.from_dlpack(copy)
    return copy.numpy() if library == "numpy" else copy
