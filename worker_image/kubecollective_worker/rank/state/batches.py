"""Gives each step the same samples at any world size. The step's number alone says which."""

from __future__ import annotations

import hashlib
import itertools
import operator
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

#: The options of a `DataLoader` that would choose the samples.
_OWN_OPTIONS = ("batch_size", "sampler", "batch_sampler", "generator", "in_order")


class Order:
    """The indexes of each step's samples."""

    def __init__(
        self, samples: int, global_batch: int, shuffle: bool, seed: int, drop_last: bool
    ) -> None:
        if operator.index(global_batch) < 1:
            raise ValueError(f"global_batch must be at least 1, not {global_batch}")
        self.steps_per_epoch = samples // global_batch if drop_last else -(-samples // global_batch)
        if not self.steps_per_epoch:
            raise ValueError(f"a dataset of {samples} samples makes no batch of {global_batch}")
        self._samples, self._global_batch = samples, global_batch
        self._shuffle, self._seed = shuffle, operator.index(seed)
        self._permutation = (-1, torch.empty(0))

    def size(self, step: int) -> int:
        """The samples of all ranks together. An epoch's last step may have fewer."""
        return min(self._global_batch, self._samples - self._start(step))

    def indexes(self, step: int) -> list[int]:
        epoch, start = step // self.steps_per_epoch, self._start(step)
        if not self._shuffle:
            return list(range(start, start + self.size(step)))
        if self._permutation[0] != epoch:
            generator = torch.Generator().manual_seed(self.seed_for("epoch", epoch))
            self._permutation = (
                epoch,
                torch.randperm(self._samples, generator=generator, device="cpu"),
            )
        return list(self._permutation[1][start : start + self._global_batch].tolist())

    def shares(self, first: int, rank: int, world_size: int) -> Iterator[tuple[list[int], int]]:
        """From a step on: a rank's indexes, and a seed for loading them."""
        for step in itertools.count(first):
            yield self.indexes(step)[rank::world_size], self.seed_for(step, rank)

    def seed_for(self, *purpose: object) -> int:
        return int.from_bytes(
            hashlib.sha256(repr((self._seed, purpose)).encode()).digest()[:4], "big"
        )

    def _start(self, step: int) -> int:
        return step % self.steps_per_epoch * self._global_batch


class Batches:
    """This rank's share of each step's samples."""

    def __init__(self, dataset: Any, order: Order, options: dict[str, Any]) -> None:
        if own := [name for name in _OWN_OPTIONS if name in options]:
            raise TypeError(f"state.batches chooses the samples, so it takes no {own[0]}")
        self.order, self._options = order, dict(options)
        self._fetch = _Fetch(dataset, self._options.pop("collate_fn", None) or default_collate)
        #: The step, rank and world size that the loader will give next.
        self._next = (-1, 0, 0)
        self._loader: Iterator[Any] = iter(())

    def get(self, step: int, rank: int, world_size: int) -> tuple[Any, float]:
        """The batch, and the factor that makes its mean count as its share of the global batch."""
        if self._next != (step, rank, world_size):
            shares = self.order.shares(step, rank, world_size)
            # With no generator of its own, a loader would draw from the global one.
            loader = DataLoader(
                self._fetch,
                batch_size=None,
                sampler=shares,
                collate_fn=_unchanged,
                generator=torch.Generator(),
                **self._options,
            )
            with torch.device("cpu"):  # It draws a seed, also if the default device is a GPU.
                self._loader = iter(loader)
        self._next, size = (step + 1, rank, world_size), self.order.size(step)
        return next(self._loader), len(range(rank, size, world_size)) * world_size / size


def length_of(dataset: Any) -> int:
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, IterableDataset) or not indexed:
        raise TypeError(
            f"state.batches needs a dataset with a length and indexes, not a "
            f"{type(dataset).__name__}. Give a stream to kc.State, if it has a state_dict"
        )
    return len(dataset)


class _Fetch:
    """A dataset whose items are whole batches."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self._dataset, self._collate = dataset, collate

    def __getitem__(self, share: tuple[list[int], int]) -> Any:
        indexes, seed = share
        if get_worker_info():  # No snapshot has a worker's generators.
            random.seed(seed)
            torch.default_generator.manual_seed(seed)
            if "numpy.random" in sys.modules:
                sys.modules["numpy.random"].seed(seed)
        if indexes:
            return self._collate(self._samples(indexes))
        return _pytree.tree_map_only(
            torch.Tensor, lambda t: t[:0], self._collate(self._samples([0]))
        )

    def _samples(self, indexes: list[int]) -> list[Any]:
        if many := getattr(self._dataset, "__getitems__", None):
            return list(many(indexes))
        return [self._dataset[index] for index in indexes]


def _unchanged(batch: Any) -> Any:
    return batch
