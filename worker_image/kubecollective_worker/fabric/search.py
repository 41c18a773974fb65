"""Chooses the pairs of nodes to measure, and finds the slow node from the results. No I/O.

A slow node makes every pair that it is in slow, and a healthy one has at least one fast pair. So
two partners for each node are enough, and a ring gives every node two in at most three rounds,
however many nodes there are.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

Pair = tuple[int, int]
Speeds = Mapping[Pair, float]

#: With up to this many nodes, every pair is measured, which fills the whole matrix.
ALL_PAIRS_UP_TO = 8
#: A node is slow if even its best pair is below this fraction of the others' median.
SLOW_SHARE = 0.6
#: Trials of each pair. With one, noise could make a healthy node look slow, or hide a slow one.
TRIALS = 3


@dataclass(frozen=True)
class Outlier:
    """A node, by index, that is much slower than the others."""

    index: int
    #: In bytes per second: its best pair, and the median of the pairs without it.
    best: float
    usual: float


def rounds(count: int) -> list[list[Pair]]:
    """Pairs of `count` nodes. Those of one round share no node, so they can run at once."""
    if count > ALL_PAIRS_UP_TO:
        chain = [[(a, a + 1) for a in range(start, count - 1, 2)] for start in (0, 1)]
        closing = (0, count - 1)
        return [*chain, [closing]] if count % 2 else [chain[0], [*chain[1], closing]]
    # Each pair's sum modulo `count` names its round, and no node has two pairs with one sum.
    pairs = [(a, b) for b in range(count) for a in range(b)]
    by_sum = ([pair for pair in pairs if sum(pair) % count == total] for total in range(count))
    return [found for found in by_sum if found]


def slowest(trials: Mapping[Pair, Sequence[float]]) -> Outlier | None:
    """The slow node, if there is one. With only two nodes, nothing tells which is at fault.

    Its best trial is compared with the others' median, so one fast trial of theirs cannot flag it.
    """
    best: dict[int, float] = {}
    for pair, speeds in trials.items():
        for index in pair:
            best[index] = max(*speeds, best.get(index, 0.0))
    if len(best) < 3:
        return None
    index = min(best, key=best.__getitem__)
    usual = statistics.median(s for pair in trials if index not in pair for s in trials[pair])
    return Outlier(index, best[index], usual) if best[index] < SLOW_SHARE * usual else None


def search(
    count: int, measure: Callable[[Sequence[Pair]], Speeds]
) -> tuple[Speeds, Outlier | None]:
    """The best speed of each pair, and the slow node. `measure` runs one round."""
    trials: dict[Pair, list[float]] = {}
    for _ in range(TRIALS):
        for pairs in rounds(count):
            for pair, speed in measure(pairs).items():
                trials.setdefault(pair, []).append(speed)
    return {pair: max(speeds) for pair, speeds in trials.items()}, slowest(trials)
