"""Durable checkpoints: the user's own, or those that a `State` keeps in a folder."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.distributed import checkpoint

from kubecollective_worker.rank.state import loading, plan
from kubecollective_worker.rank.state.capture import Capture, Stateful
from kubecollective_worker.rank.state.sharing import Sharing
from kubecollective_worker.rank.state.world import World

_WORLD_SIZE = "world-size"


@dataclass(frozen=True)
class Checkpoints:
    """Tells a `State` about the checkpoints that a script keeps in a way of its own."""

    #: Returns the step of the newest whole checkpoint, or None. Only rank 0 calls it.
    latest: Callable[[], int | None]
    #: Loads the checkpoint of a step into the objects. Every rank calls it.
    load: Callable[[int], object]
    #: Writes one for a step, and returns when it is whole. Every rank calls it.
    save: Callable[[int], object] | None = None


def in_folder(folder: str | os.PathLike[str], objects: Mapping[str, Stateful]) -> Checkpoints:
    """Each is a folder that `torch.distributed.checkpoint` has written, such as `step-00000120`."""
    if "://" in os.fspath(folder):
        raise ValueError(f"{folder} is no folder. Mount the storage, or give a kc.Checkpoints")
    root = Path(folder).expanduser().absolute()

    def latest() -> int | None:
        # torch writes `.metadata` last, so one that was cut short has none.
        names = (file.parent.name for file in root.glob("step-*/.metadata"))
        found = (re.fullmatch(r"step-([0-9]+)", name) for name in names)
        return max((int(m[1]) for m in found if m and path(int(m[1])).name == m[0]), default=None)

    def path(step: int) -> Path:
        return root / f"step-{step:08}"

    return Checkpoints(
        latest,
        lambda step: loading.load(objects, _Saved(path(step)), World()),
        lambda step: _save(objects, path(step), World()),
    )


def _save(objects: Mapping[str, Stateful], path: Path, world: World) -> None:
    capture, sharing = Capture(objects), Sharing(world)
    outlines = capture.outlines()
    if world.rank == 0:  # An earlier one of this step must not seem whole while it is replaced.
        (path / ".metadata").unlink(missing_ok=True)
    sharing.update(capture, outlines)
    tensors = sharing.tensors(capture) | sharing.outlines(outlines)
    tensors[_WORLD_SIZE] = torch.tensor(world.size, device="cpu")
    alone = world.size == 1
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        checkpoint.save(
            tensors,
            storage_writer=checkpoint.FileSystemWriter(path),
            planner=plan.planner_of({}),
            process_group=None if alone else world.group,
            no_dist=alone,
        )


class _Saved:
    """A `loading.Source`."""

    def __init__(self, path: Path) -> None:
        self._reader = checkpoint.FileSystemReader(path)
        self.metadata = self._reader.read_metadata()
        if _WORLD_SIZE not in self.metadata.state_dict_metadata:
            raise ValueError(f"kc.State has not written {path}. Load it with a kc.Checkpoints")
        self._reader.set_up_storage_reader(self.metadata, False)
        planner, size = checkpoint.DefaultLoadPlanner(False, False), torch.tensor(0, device="cpu")
        planner.set_up_planner({_WORLD_SIZE: size}, self.metadata)
        self.read(planner)
        self.world_size = int(size)

    def read(self, planner: checkpoint.DefaultLoadPlanner) -> None:
        self._reader.read_data(planner.create_local_plan(), planner).wait()
