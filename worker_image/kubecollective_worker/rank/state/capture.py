"""Turns objects' state dicts into the flat, named tensors that torch's checkpoint planners take.

torch's own flattening turns keys into text, drops empty dicts, and can only load into a dict that
has every key already, which a new optimizer's has not. So each state dict is pickled with a
reference in place of each tensor. That pickle is its *outline*, and is stored as one more tensor.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch.distributed.tensor import DTensor

from kubecollective_worker.rank.state.generators import Accessors


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def stateful(name: str, value: Any) -> Stateful:
    """Raises `TypeError` for what cannot be saved."""
    if isinstance(value, torch.Generator):
        return Accessors(value.get_state, value.set_state)
    if hasattr(value, "consolidate_state_dict"):
        raise TypeError(
            f"{name} is a {type(value).__name__}, which gathers its state on one rank. Use FSDP2"
        )
    if all(callable(getattr(value, each, None)) for each in ("state_dict", "load_state_dict")):
        return value  # type: ignore[no-any-return]
    is_loader = isinstance(value, torch.utils.data.DataLoader)
    hint = ". Use state.batches, or a StatefulDataLoader" if is_loader else ""
    raise TypeError(
        f"{name} is a {type(value).__name__}, with no state_dict and load_state_dict{hint}"
    )


class Reference(NamedTuple):
    """What an outline says of a tensor. It is pickled as a plain tuple."""

    path: str
    #: Of the whole tensor, if it is sharded.
    shape: tuple[int, ...]
    dtype: torch.dtype
    device_type: str
    #: For a DTensor: how it is sharded, and the names of its mesh's dimensions.
    placements: tuple[Any, ...] | None
    mesh_names: tuple[str, ...] | None


def outline_path(name: str) -> str:
    return f"{name}:outline"


def owned_by(rank: int, path: str) -> str:
    """The stored name of what not all ranks have in common."""
    return f"rank{rank}/{path}"


def first_rank_of_submesh(tensor: DTensor, world_size: int) -> int | None:
    """None if its mesh has all ranks. Otherwise another mesh may have other data of that name."""
    mesh = tensor.device_mesh
    return None if mesh.size() == world_size else int(mesh.mesh.min())


class Capture:
    """The objects' state as it is now. The tensors are the live ones, and not copies."""

    def __init__(self, objects: Mapping[str, Stateful]) -> None:
        #: By path, such as "optimizer.state.0.exp_avg". Tied tensors are there once.
        self.tensors: dict[str, torch.Tensor] = {}
        self.references: dict[str, Reference] = {}
        self._states = {name: objects[name].state_dict() for name in sorted(objects)}
        self._paths: dict[int, str] = {}
        by_memory: dict[object, str] = {}
        for name, state in self._states.items():
            for path, tensor in _tensors_in(state, name):
                while path in self.tensors:  # The keys 1 and "1" give the same path.
                    path += "'"
                self._paths[id(tensor)] = by_memory.setdefault(memory_of(tensor), path)
                if self._paths[id(tensor)] == path:
                    self.tensors[path] = tensor.detach()
                    self.references[path] = _reference(path, tensor)

    def outlines(self) -> dict[str, bytes]:
        """By path."""
        return {outline_path(name): self._outline(name) for name in self._states}

    def _outline(self, name: str) -> bytes:
        paths, references = self._paths, self.references

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: object) -> object:
                path = paths.get(id(value))
                return path and tuple(references[path])

        try:
            Pickler(file := io.BytesIO(), protocol=5).dump(self._states[name])
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(f"the state_dict of {name!r} cannot be pickled: {error}") from error
        return file.getvalue()


def _tensors_in(value: object, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Any other tensor, such as a sparse one or one inside an object, stays in the outline."""
    if isinstance(value, torch.Tensor):
        ordinary = isinstance(value, DTensor) or type(value.detach()) is torch.Tensor
        dense = value.layout is torch.strided and not (value.is_quantized or value.is_nested)
        if ordinary and dense and not value.is_meta:
            yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not isinstance(item, int | float | str):
                yield from _tensors_in(item, f"{path}.{key}")


def memory_of(tensor: torch.Tensor) -> object:
    """It goes by the storage and not by its address, which all empty shards have in common."""
    local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    place = (local.untyped_storage()._cdata, local.storage_offset(), local.stride())
    return (*place, tensor.shape, tensor.dtype)


def _reference(path: str, tensor: torch.Tensor) -> Reference:
    common = (path, tuple(tensor.shape), tensor.dtype, tensor.device.type)
    if not isinstance(tensor, DTensor):
        return Reference(*common, None, None)
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError(f"{path} is a partial DTensor: redistribute it in its state_dict")
    return Reference(*common, tuple(tensor.placements), tensor.device_mesh.mesh_dim_names)
