"""Finds the rank that the others wait for, and its slow line. All functions are pure.

`rank/training/collective_time.py` says why that rank is the one with the least time in collectives.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kubecollective_worker.contracts.progress import CollectiveSeconds, SampledLine

#: A rank becomes a straggler by making three steps of four so much longer, and stays one until
#: its usual step is less than half of that longer.
LEAST_SLOWDOWN = 0.1
#: A line must have this much of the extra time to be named.
_LEAST_PART = 0.4
#: A line in a function that another line calls is named instead, if it has this much of its time.
_INNER_PART = 0.6


@dataclass(frozen=True)
class Suspect:
    rank: int
    #: A rank whose wait is the usual one.
    peer: int
    #: How much longer it makes its median step, and at least three steps of four.
    slowdown: float
    steady_slowdown: float
    measured: CollectiveSeconds

    @property
    def begins(self) -> bool:
        return self.steady_slowdown >= LEAST_SLOWDOWN

    @property
    def lasts(self) -> bool:
        return self.slowdown >= LEAST_SLOWDOWN / 2


def suspect(
    ranks: Mapping[int, CollectiveSeconds], rank: int | None = None, healthy_step: float = 0.0
) -> Suspect | None:
    """Compare a rank with the others. By default it is the one that waits least.

    Collectives that overlap with computation, as DDP's do, each wait for the same delay. So their
    sum is only an upper bound, and how much longer the step is than `healthy_step` is another.
    """
    ordered = sorted(ranks, key=lambda each: ranks[each].median)
    if len(ordered) < 2 or (rank is not None and rank not in ranks):
        return None
    rank = ordered[0] if rank is None else rank
    ordered.remove(rank)
    peer, own = ordered[len(ordered) // 2], ranks[rank]

    def slowdown(extra: float) -> float:
        extra = min(extra, own.step - healthy_step)
        return extra / max(own.step - extra, own.step / 100, 1e-9)

    # In most steps the peer must wait, and it must be this rank that does not.
    theirs = ranks[peer]
    steady = min(theirs.lower_quartile - own.median, theirs.median - own.upper_quartile)
    return Suspect(rank, peer, slowdown(theirs.median - own.median), slowdown(steady), own)


def healthy_step(ranks: Mapping[int, CollectiveSeconds], known: float) -> float:
    """The length of a step in which no rank is waited for, or 0 if that is not known."""
    if not (found := suspect(ranks)):
        return known
    if not found.lasts:
        # The least, since a new straggler's first measurement may come before the others'.
        return min(each.step for each in ranks.values())
    work_changed = found.measured.step < known * (1 - LEAST_SLOWDOWN / 2)
    return 0.0 if work_changed else known


def waiting_seconds(ranks: Mapping[int, CollectiveSeconds]) -> dict[int, float]:
    """For how long in a step each rank waits for the slowest."""
    least = min((each.median for each in ranks.values()), default=0.0)
    return {rank: each.median - least for rank, each in ranks.items()}


def slow_line(own: Sequence[SampledLine], peers: Sequence[SampledLine], slowdown: float) -> str:
    """The line, as "data.py:88", in which a rank spends the time that its peer waits, if any.

    It is the innermost that has most of that time, and the user's own if one does.
    """
    usual = {line.place: line.share for line in peers}
    extra = {line: line.share - usual.get(line.place, 0.0) for line in own}
    most = max(extra.values(), default=0.0)
    if most < _LEAST_PART * slowdown / (1 + slowdown):
        return ""
    lines = (line for line, share in extra.items() if share >= _INNER_PART * most)
    return os.path.basename(max(lines, key=lambda line: (line.is_users, line.depth)).place)
