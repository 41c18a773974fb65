"""Serializes a value as one byte tensor: its pickle, followed by its arrays.

Arrays stay out of the pickle, so those on a GPU need not pass through the host under NCCL.
"""

import io
import itertools
import pickle
from typing import Any

import torch

from . import arrays

_ALIGNMENT = 16  # enough to view the bytes as any dtype


def pack(value: Any, device: torch.device) -> torch.Tensor:
    try:
        pickled, tensors = _pickle_without_arrays(pickle.Pickler, value)
    except (pickle.PicklingError, AttributeError):
        from ray.cloudpickle import CloudPickler  # for lambdas, and classes sent with a call

        pickled, tensors = _pickle_without_arrays(CloudPickler, value)
    head = bytearray(len(pickled).to_bytes(_ALIGNMENT, "little") + pickled)
    sizes = [_padded(len(head)), *(_padded(tensor.nbytes) for tensor in tensors)]
    packed = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
    packed[: len(head)] = torch.frombuffer(head, dtype=torch.uint8)
    for start, tensor in zip(itertools.accumulate(sizes), tensors, strict=False):
        packed[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
    return packed


def unpack(packed: torch.Tensor) -> Any:
    length = int.from_bytes(to_bytes(packed[:_ALIGNMENT]), "little")
    body = packed[_padded(_ALIGNMENT + length) :]
    loaded: dict[int, Any] = {}

    class ArrayUnpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Any:
            number, start, size, dtype, shape, library, parameter = reference
            if number not in loaded:
                tensor = body[start : start + size].view(dtype).view(shape)
                array = arrays.from_tensor(tensor, library)
                loaded[number] = (
                    array if parameter is None else torch.nn.Parameter(array, parameter)
                )
            return loaded[number]

    return ArrayUnpickler(io.BytesIO(to_bytes(packed[_ALIGNMENT : _ALIGNMENT + length]))).load()


def to_bytes(tensor: torch.Tensor) -> bytearray:
    copy = bytearray(len(tensor))
    torch.frombuffer(copy, dtype=torch.uint8).copy_(tensor)
    return copy


def _pickle_without_arrays(base: Any, value: Any) -> tuple[bytes, list[torch.Tensor]]:
    tensors: list[torch.Tensor] = []
    seen: dict[int, tuple[Any, Any]] = {}  # keeps each array alive, so its id is not reused
    end = 0

    class ArrayPickler(base):  # type: ignore[misc]
        def persistent_id(self, each: Any) -> Any:
            nonlocal end
            if (library := arrays.library_of(each)) is None:
                return None
            if id(each) not in seen:
                tensor = arrays.to_tensor(each)
                parameter = each.requires_grad if isinstance(each, torch.nn.Parameter) else None
                location = (len(tensors), end, tensor.nbytes, tensor.dtype, tuple(tensor.shape))
                seen[id(each)] = each, (*location, library, parameter)
                tensors.append(tensor)
                end += _padded(tensor.nbytes)
            return seen[id(each)][1]

    file = io.BytesIO()
    ArrayPickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue(), tensors


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
