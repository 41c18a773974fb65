"""A rank's identity within its group, and the addresses at which ranks meet."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class RankInfo:
    """One rank's number, host and GPUs in one epoch: all it needs but the master's address."""

    role: str
    backend: str
    epoch: int
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    pod_index: int
    pod_count: int
    #: The IP address at which the other ranks reach this one.
    host: str
    #: The index of the rank's first GPU among those that its process sees, if it has any.
    gpu: int | None = None
    #: How many GPUs are the rank's own, from `gpu` on.
    gpu_count: int = 1
    #: Whether its commands start from a process that has their libraries imported.
    preload: bool = False

    @property
    def gpus(self) -> range:
        """The indexes of the rank's own GPUs."""
        return range(0) if self.gpu is None else range(self.gpu, self.gpu + self.gpu_count)


@dataclass(frozen=True)
class Address:
    """Where the store of one epoch listens."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Rendezvous:
    """Where the members of a link can build a communicator of their own, in one epoch.

    The link's rank 0 has the port reserved, and must be the one to listen on it.
    """

    master_address: str
    master_port: int
    #: This rank's number in the link.
    rank: int
    #: The number in the link of the first member from this rank's role.
    rank_offset: int
    world_size: int
    epoch: int


@functools.lru_cache(maxsize=64)
def compact(ranks: tuple[int, ...]) -> Sequence[int]:
    """The same ranks, as a range if possible. Equal ones share one object, and so one pickle."""
    if len(ranks) > 1 and (step := ranks[1] - ranks[0]):
        spaced = range(ranks[0], ranks[-1] + step, step)
        if tuple(spaced) == ranks:
            return spaced
    return ranks


def name_ranks(ranks: Iterable[int]) -> str:
    """For example "rank 3", or "ranks 0-2, 5"."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"
