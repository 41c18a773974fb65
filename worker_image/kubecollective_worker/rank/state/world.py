"""The collectives of a `State`. They use a process group of their own, so none waits for a GPU."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
U = TypeVar("U")

#: By torch's default process group, which is a new one in each epoch of a warm role.
_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class World:
    """The ranks of torch's default process group, or without one, this process alone."""

    def __init__(self) -> None:
        joined = dist.is_available() and dist.is_initialized()
        self.rank: int = dist.get_rank() if joined else 0
        self.size: int = dist.get_world_size() if joined else 1

    @property
    def group(self) -> Any:
        if dist.group.WORLD not in _groups:
            only_ray = getattr(dist.group.WORLD, "transport", None) == "Ray"
            _groups[dist.group.WORLD] = dist.new_group(backend="ray" if only_ray else "gloo")
        return _groups[dist.group.WORLD]

    def maximum(self, *values: int) -> list[int]:
        """Of each value, the greatest that any rank has."""
        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group)
        return list(tensor.tolist())

    def any(self, flag: bool) -> bool:
        return bool(self.maximum(flag)[0])

    def all_gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def decide(self, value: T, on_first: Callable[[list[T]], Sequence[U]]) -> U:
        """Rank 0 gets every rank's value, and works out one answer for each."""
        if self.size == 1:
            return on_first([value])[0]
        values = [value] * self.size if self.rank == 0 else None
        dist.gather_object(value, values, 0, self.group)
        answer: list[Any] = [None]
        answers = list(on_first(values)) if values else None
        dist.scatter_object_list(answer, answers, 0, self.group)
        return answer[0]  # type: ignore[no-any-return]

    def say(self, message: str) -> None:
        if self.rank == 0:
            print(f"kubecollective: {message}", file=sys.stderr, flush=True)
