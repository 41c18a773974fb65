"""Finds what all ranks have in common, so that it is stored once.

torch's checkpoints take every plain tensor to be the same on all ranks. That is wrong for batch
norm statistics, a sampler's order or a pipeline's stages. So this compares them, at each snapshot.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch.distributed.tensor import DTensor

from kubecollective_worker.rank.state import fingerprints
from kubecollective_worker.rank.state.capture import (
    Capture,
    Reference,
    first_rank_of_submesh,
    owned_by,
)
from kubecollective_worker.rank.state.world import World


class Sharing:
    def __init__(self, world: World) -> None:
        self._world = world
        self._references: dict[str, Reference] | None = None
        #: By path, the name under which each tensor is stored.
        self._names: dict[str, str] = {}
        #: The plain tensors that are equal on all ranks, and those that once were not, by path.
        self._shared: list[str] = []
        self._own: set[str] = set()
        self._shared_outlines: set[str] = set()

    def update(self, capture: Capture, outlines: Mapping[str, bytes], force: bool = False) -> bool:
        """Every rank calls it. Returns whether any has other tensors or names, or gave `force`."""
        if self._references is None:
            self._check_names(list(outlines))
        changed = force or capture.references != self._references
        shared = [] if changed else sorted(self._fingerprints(capture, self._shared).items())
        hashes = list(map(fingerprints.digest, [repr(shared).encode(), *outlines.values()]))
        any_changed, *extremes = self._world.maximum(changed, *hashes, *(-h for h in hashes))
        same_tensors, *same = (
            a == -b for a, b in zip(extremes, extremes[len(hashes) :], strict=False)
        )
        self._shared_outlines = {path for path, equal in zip(outlines, same, strict=True) if equal}
        if any_changed or not same_tensors:
            self._compare_tensors(capture)
            return True
        return False

    def tensors(self, capture: Capture) -> dict[str, torch.Tensor]:
        """By stored name. Ranks that have the same name have the same tensor, or shards of it."""
        return {self._names[path]: tensor for path, tensor in capture.tensors.items()}

    def outlines(self, outlines: Mapping[str, bytes]) -> dict[str, torch.Tensor]:
        """Those that this rank stores, by stored name."""
        rank, shared = self._world.rank, self._shared_outlines
        return {
            path if path in shared else owned_by(rank, path): torch.frombuffer(
                bytearray(data), dtype=torch.uint8
            )
            for path, data in outlines.items()
            if rank == 0 or path not in shared
        }

    def _check_names(self, paths: list[str]) -> None:
        def same(all_paths: list[list[str]]) -> list[bool]:
            return [all(each == all_paths[0] for each in all_paths)] * len(all_paths)

        if not self._world.decide(paths, same):
            raise ValueError("every rank must give kc.State the same names")

    def _fingerprints(self, capture: Capture, paths: list[str]) -> dict[str, int]:
        if self._world.size == 1:
            return dict.fromkeys(paths, 0)
        return fingerprints.of_tensors({path: capture.tensors[path] for path in paths})

    def _compare_tensors(self, capture: Capture) -> None:
        plain = [path for path, each in capture.references.items() if each.placements is None]
        found = self._fingerprints(capture, [path for path in plain if path not in self._own])
        contents = {(*capture.references[path][:3], value) for path, value in found.items()}
        self._shared = self._world.decide(
            contents, lambda sets: [sorted(each[0] for each in set.intersection(*sets))] * len(sets)
        )
        self._own |= set(plain).difference(self._shared)
        self._references = capture.references
        self._names = {path: self._name(path, tensor) for path, tensor in capture.tensors.items()}

    def _name(self, path: str, tensor: torch.Tensor) -> str:
        if isinstance(tensor, DTensor):
            owner = first_rank_of_submesh(tensor, self._world.size)
        else:
            owner = self._world.rank if path in self._own else None
        return path if owner is None else owned_by(owner, path)
