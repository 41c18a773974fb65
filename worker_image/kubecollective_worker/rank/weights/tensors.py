"""Finds a model's tensors by their plain names, and the blocks of each that this rank holds."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor, _utils
from torch.nn.parallel import DataParallel, DistributedDataParallel

from kubecollective_worker.rank.state.capture import memory_of
from kubecollective_worker.rank.weights.plan import Block, Entry, Piece, Shape

#: The child in which `torch.compile` keeps the module that it wraps.
_COMPILED = "_orig_mod"


class Tensors:
    """The live tensors of a state dict, and not copies. With `dtype`, floats are sent as that."""

    def __init__(self, state: Mapping[str, Any], dtype: torch.dtype | None = None) -> None:
        self.entries: dict[str, Entry] = {}
        #: By an entry's `first_name`, a view of each block.
        self.blocks: dict[str, dict[Block, torch.Tensor]] = {}
        first_names: dict[object, str] = {}
        for name, tensor in state.items():
            _check_ordinary(name, tensor)
            first = first_names.setdefault(memory_of(tensor), name)
            if first == name:
                self.blocks[name] = _blocks(name, tensor)
            sent_as = dtype if dtype and tensor.is_floating_point() else tensor.dtype
            self.entries[name] = Entry(tuple(tensor.shape), sent_as, first, (*self.blocks[first],))
        if not self.entries:
            raise ValueError("the model has no parameters or buffers")

    def to_read(self, piece: Piece) -> list[torch.Tensor]:
        """The one view that a sender reads a piece from."""
        offset = map(operator.sub, piece.block.offset, piece.within.offset)
        return [part(self.blocks[piece.held_as][piece.within], offset, piece.block.shape)]


def to_send(model: Any, dtype: torch.dtype | None) -> Tensors:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point type, as torch.bfloat16, not {dtype!r}")
    return Tensors(model if isinstance(model, Mapping) else _state(model), dtype)


def to_fill(model: Any) -> Tensors:
    state = _state(model)
    for name, tensor in state.items():
        if isinstance(tensor, DTensor):
            raise TypeError(f"{name} is a DTensor, but a receiver must hold its weights whole")
    tensors = Tensors(state)
    own = {_storage(each) for each in itertools.chain(model.parameters(), model.buffers())}
    for name, tensor in state.items():
        if _storage(tensor) not in own:
            raise ValueError(
                f"state_dict() gives a copy of {name}, so it cannot be filled in place"
            )
    return tensors


def unwrapped(model: Any) -> Any:
    """The module inside DDP and `torch.compile`."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    if isinstance(model, DistributedDataParallel | DataParallel):
        return unwrapped(model.module)
    return unwrapped(model._modules[_COMPILED]) if _COMPILED in model._modules else model


def part(tensor: torch.Tensor, offset: Iterable[int], shape: Shape) -> torch.Tensor:
    if tensor.shape == shape:
        return tensor
    return tensor[tuple(slice(at, at + size) for at, size in zip(offset, shape, strict=True))]


def _state(model: Any) -> dict[str, Any]:
    """Unlike `named_parameters`, `state_dict` gives FSDP2's shards even after a forward pass."""
    return {
        name.replace(f"{_COMPILED}.", ""): tensor
        for name, tensor in unwrapped(model).state_dict(keep_vars=True).items()
        if name.rpartition(".")[2] != "_extra_state"
    }


def _local(tensor: Any) -> Any:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def _storage(tensor: torch.Tensor) -> int | None:
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else None


def _check_ordinary(name: str, value: Any) -> None:
    local = _local(value)
    if not isinstance(local, torch.Tensor) or type(local.detach()) is not torch.Tensor:
        raise TypeError(f"{name} is a {type(local).__name__}, and not a plain tensor or a DTensor")
    if local.layout is not torch.strided or local.is_quantized or local.is_nested:
        raise TypeError(f"{name} is sparse, quantized or nested, and only dense tensors are sent")
    if local.is_meta:
        raise ValueError(f"{name} is on the meta device: give it memory, as to_empty() does")


def _blocks(name: str, tensor: Any) -> dict[Block, torch.Tensor]:
    """Empty ones are left out."""
    local, zeros = _local(tensor).detach(), (0,) * tensor.dim()
    if not isinstance(tensor, DTensor):
        return {Block(zeros, tuple(local.shape)): local} if local.numel() else {}
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError(f"{name} is a partial DTensor: redistribute it first")
    if not local.numel():
        return {}
    layout = (tensor.shape, tensor.device_mesh, tensor.placements)
    if hasattr(_utils, "compute_local_shape_and_chunks"):
        shape, offsets, starts, shapes = _utils.compute_local_shape_and_chunks(*layout)
    else:  # An older torch knows only shards that are one block.
        shape, offset = _utils.compute_local_shape_and_global_offset(*layout)
        offsets, starts, shapes = [offset], [zeros], [shape]
    if local.shape != tuple(shape):
        raise ValueError(
            f"the shard of {name} is {list(local.shape)}, but its placements make it {list(shape)}"
        )
    return {
        Block(tuple(offset), tuple(size)): part(local, start, tuple(size))
        for offset, start, size in zip(offsets, starts, shapes, strict=True)
        if all(size)
    }
