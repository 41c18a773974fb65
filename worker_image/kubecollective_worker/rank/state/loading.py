"""Puts a snapshot or a checkpoint back into the objects, at any world size."""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch.distributed import tensor as distributed_tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, Metadata
from torch.distributed.tensor import DTensor

from kubecollective_worker.rank.state.capture import (
    Capture,
    Reference,
    Stateful,
    first_rank_of_submesh,
    outline_path,
    owned_by,
)
from kubecollective_worker.rank.state.generators import GLOBAL_GENERATORS
from kubecollective_worker.rank.state.world import World


class Source(Protocol):
    """A snapshot, or a checkpoint."""

    metadata: Metadata
    #: Of the ranks that saved it.
    world_size: int

    def read(self, planner: DefaultLoadPlanner) -> None:
        """Fill the tensors that the planner was set up with."""


def load(objects: Mapping[str, Stateful], source: Source, world: World) -> None:
    """It reads straight into the objects' own tensors where it can, to need no more memory."""
    loader = _Loader(objects, source, world)
    for name, state in loader.states().items():
        objects[name].load_state_dict(state)
    if loader.per_rank and source.world_size != world.size:
        world.say(
            f"some state of {', '.join(sorted(loader.per_rank))} differed between the ranks. Each "
            f"has now got that of the rank whose number was its own modulo {source.world_size}"
        )


class _Loader:
    def __init__(self, objects: Mapping[str, Stateful], source: Source, world: World) -> None:
        self._objects, self._source, self._world = objects, source, world
        self._stored = source.metadata.state_dict_metadata
        self._live = Capture(objects).tensors
        #: By an optimizer's name, and the number that its state dict gives the parameter.
        self._parameters = {
            (name, str(number)): parameter
            for name, each in objects.items()
            for number, parameter in enumerate(_optimized_by(each))
        }
        self._earlier_rank = world.rank % source.world_size
        #: By stored name, where each tensor will be read into.
        self._destinations: dict[str, torch.Tensor] = {}
        #: The names of the objects of which something was stored for each rank.
        self.per_rank: set[str] = set()

    def states(self) -> dict[str, Any]:
        outlines, wanted = {}, {}
        for name in self._objects:
            stored = self._stored_name(name, outline_path(name), self._earlier_rank)
            # A further rank keeps its own generators, and does not repeat another's numbers.
            is_anothers = stored != outline_path(name) and self._earlier_rank != self._world.rank
            if not (name in GLOBAL_GENERATORS and is_anothers):
                outlines[name] = bytearray(self._stored[stored].size[0])
                wanted[stored] = torch.frombuffer(outlines[name], dtype=torch.uint8)
        self._read(wanted)
        states = {name: self._unpickle(name, data) for name, data in outlines.items()}
        self._read({name: t for name, t in self._destinations.items() if t.numel()})
        self.per_rank -= GLOBAL_GENERATORS.keys()
        return states

    def _read(self, tensors: dict[str, torch.Tensor]) -> None:
        planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(tensors, self._source.metadata)
        with torch.no_grad():
            self._source.read(planner)

    def _unpickle(self, name: str, data: bytearray) -> Any:
        destination = self._destination

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, fields: Any) -> torch.Tensor:
                return destination(name, Reference(*fields))

        return Unpickler(io.BytesIO(data)).load()

    def _stored_name(self, name: str, path: str, owner: int) -> str:
        if owned_by(owner, path) in self._stored:
            self.per_rank.add(name)
            return owned_by(owner, path)
        if path not in self._stored:
            raise ValueError(f"what is being restored has no {path}: it is of another kc.State")
        return path

    def _destination(self, name: str, wanted: Reference) -> torch.Tensor:
        tensor = self._live_tensor(wanted)
        if tensor is None:
            tensor = self._live[wanted.path] = self._new_tensor(name, wanted)
        if not tensor.numel():
            return tensor
        owner: int | None = self._earlier_rank
        if isinstance(tensor, DTensor):
            owner = first_rank_of_submesh(tensor, self._world.size)
            if wanted.path not in self._stored and self._world.size != self._source.world_size:
                raise ValueError(
                    f"{wanted.path} was sharded over only some of the {self._source.world_size} "
                    "ranks, so it can only be restored on as many"
                )
        stored = self._stored_name(name, wanted.path, owner or 0)
        return self._destinations.setdefault(stored, tensor)

    def _live_tensor(self, wanted: Reference) -> torch.Tensor | None:
        live = self._live.get(wanted.path)
        if live is None or (live.shape, live.dtype) != (wanted.shape, wanted.dtype):
            return None
        overlaps_itself = not live.is_contiguous() and 0 in live.stride()
        return None if overlaps_itself or live.is_inference() else live

    def _new_tensor(self, name: str, wanted: Reference) -> torch.Tensor:
        """A new optimizer has no state yet. It is sharded as the parameter that it belongs to."""
        parameter = self._parameter(name, wanted.path)
        if parameter is not None and _is_laid_out_as(parameter, wanted):
            return torch.empty_like(parameter, dtype=wanted.dtype, requires_grad=False)
        if wanted.placements is None:
            device = wanted.device_type if torch.accelerator.is_available() else "cpu"
            return torch.empty(wanted.shape, dtype=wanted.dtype, device=device)
        sharded = (each for each in (parameter, *self._live.values()) if isinstance(each, DTensor))
        for mesh in (each.device_mesh for each in sharded):
            if (mesh.mesh_dim_names, mesh.ndim) == (wanted.mesh_names, len(wanted.placements)):
                return distributed_tensor.empty(
                    wanted.shape, dtype=wanted.dtype, device_mesh=mesh, placements=wanted.placements
                )
        raise ValueError(f"{wanted.path} is sharded, and nothing in the kc.State has such a mesh")

    def _parameter(self, name: str, path: str) -> torch.Tensor | None:
        number = path.removeprefix(f"{name}.state.").partition(".")[0]
        return self._parameters.get((name, number))


def _optimized_by(candidate: Any) -> list[torch.Tensor]:
    groups = candidate.param_groups if isinstance(candidate, torch.optim.Optimizer) else []
    return [parameter for group in groups for parameter in group["params"]]


def _is_laid_out_as(tensor: torch.Tensor, wanted: Reference) -> bool:
    found = (tensor.shape, tensor.device.type, isinstance(tensor, DTensor))
    return bool(found == (wanted.shape, wanted.device_type, wanted.placements is not None))
