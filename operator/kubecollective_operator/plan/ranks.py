"""Rank assignment: which place in its role each pod takes.

The pod in place `i` holds the ranks from `i * ranksPerPod` on, so a pod's ranks are contiguous.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile


@dataclass(frozen=True)
class Candidate:
    name: str
    #: The values of the topology keys, widest first, and last the node.
    location: tuple[str, ...]


def assign(
    candidates: Sequence[Candidate], replicas: int, previous: Mapping[str, int]
) -> dict[str, int]:
    """Give pods their places, by name.

    A pod keeps the place that it had. New pods get theirs only when there are enough to fill the
    role, since the best order depends on all of them. Pods that are near each other end up
    adjacent, and a replacement goes beside the pods that are nearest to it.
    """
    previous = {name: place for name, place in previous.items() if place < replicas}
    placed = {previous[pod.name]: pod for pod in candidates if pod.name in previous}
    free = [place for place in range(replicas) if place not in placed]
    new = [pod for pod in candidates if pod.name not in previous][: len(free)]
    new.sort(key=lambda pod: (pod.location, pod.name))
    if len(new) == len(free):
        placed |= _fill(free, new, placed) if placed else dict(zip(free, new, strict=True))
    return {pod.name: place for place, pod in sorted(placed.items())}


def _fill(
    free: list[int], new: list[Candidate], survivors: Mapping[int, Candidate]
) -> dict[int, Candidate]:
    """Settle the closest pairs of a gap and a pod first, and the rest in topology order."""
    pairs = [
        (-_nearness(pod, survivors[beside]), place, order)
        for place in free
        for beside in (place - 1, place + 1)
        if beside in survivors
        for order, pod in enumerate(new)
    ]
    filled: dict[int, Candidate] = {}
    waiting = dict(enumerate(new))
    for closeness, place, order in sorted(pairs):
        if closeness and place not in filled and order in waiting:
            filled[place] = waiting.pop(order)
    rest = [place for place in free if place not in filled]
    return filled | dict(zip(rest, waiting.values(), strict=True))


def _nearness(one: Candidate, other: Candidate) -> int:
    """How many levels of the topology two pods share."""
    levels = zip(one.location, other.location, strict=True)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], levels)))
