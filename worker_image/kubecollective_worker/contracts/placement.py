"""Rank assignment: gives each pod an index in its role.

The pod with index `i` holds the ranks from `i * ranksPerPod` on, so a pod's ranks are contiguous.
The operator uses this, and so does a coordinator that chooses a role's members.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile


@dataclass(frozen=True)
class Candidate:
    """A pod that can be given ranks."""

    name: str
    #: Its node's values of the topology keys, largest domain first, and then the node's name.
    location: tuple[str, ...]


def assign(
    candidates: Sequence[Candidate], replicas: int, previous: Mapping[str, int]
) -> dict[str, int]:
    """Return each pod's index, by pod name.

    A pod keeps its `previous` index. New pods get theirs only when there are enough to fill the
    role, since the best order depends on all of them. Pods that are close in the topology get
    adjacent indexes, and a replacement goes next to the pods that are closest to it.
    """
    previous = {name: index for name, index in previous.items() if index < replicas}
    placed = {previous[pod.name]: pod for pod in candidates if pod.name in previous}
    free = [index for index in range(replicas) if index not in placed]
    new = [pod for pod in candidates if pod.name not in previous][: len(free)]
    new.sort(key=lambda pod: (pod.location, pod.name))
    if len(new) == len(free):
        placed |= _fill_gaps(free, new, placed) if placed else dict(zip(free, new, strict=True))
    return {pod.name: index for index, pod in sorted(placed.items())}


def _fill_gaps(
    free: list[int], new: list[Candidate], survivors: Mapping[int, Candidate]
) -> dict[int, Candidate]:
    """Give the free indexes to new pods: closest neighbors first, the rest in topology order."""
    pairs = [
        (-_shared_levels(pod, survivors[neighbor]), index, position)
        for index in free
        for neighbor in (index - 1, index + 1)
        if neighbor in survivors
        for position, pod in enumerate(new)
    ]
    filled: dict[int, Candidate] = {}
    waiting = dict(enumerate(new))
    for score, index, position in sorted(pairs):
        if score and index not in filled and position in waiting:
            filled[index] = waiting.pop(position)
    rest = [index for index in free if index not in filled]
    return filled | dict(zip(rest, waiting.values(), strict=True))


def _shared_levels(one: Candidate, other: Candidate) -> int:
    """Return how many levels of the topology two pods share."""
    levels = zip(one.location, other.location, strict=True)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], levels)))
