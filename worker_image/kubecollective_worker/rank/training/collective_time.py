"""Finds for how long in a step a rank has an unfinished collective, from the backends' records.

A collective ends at about the same moment on all its ranks. So the rank that the others wait for
has the least such time, and what another rank has beyond that is its wait.
"""

from __future__ import annotations

import bisect
import math
import statistics
from collections import deque
from collections.abc import Iterable

from kubecollective_worker.backends.recorder import Timings
from kubecollective_worker.contracts.progress import CollectiveSeconds

#: Fewer steps than this say too little, so slow steps are judged over a longer time.
LEAST_STEPS = 8
_MOST_STEPS = 512


class CollectiveTime:
    def __init__(self) -> None:
        #: When each step that is yet to be measured began and ended.
        self._steps: deque[tuple[float, float]] = deque(maxlen=_MOST_STEPS)
        #: For each of the latest measured steps, its seconds in collectives and in all.
        self._measured: list[tuple[float, float]] = []

    def add_step(self, began: float, ended: float) -> None:
        self._steps.append((began, ended))

    def skip(self) -> None:
        """Leave the steps so far unmeasured, but for as many as the next measurement may lack."""
        while len(self._steps) > LEAST_STEPS:
            self._steps.popleft()

    @property
    def since(self) -> float:
        """Collectives that began before this are of no use."""
        return self._steps[0][0] if self._steps else float("inf")

    def measure(self, timings: Iterable[Timings]) -> CollectiveSeconds | None:
        """Measure the new steps. None if there are too few."""
        latest = self._steps[-1][1] if self._steps else 0.0
        timings = list(timings)
        known_since = max((each.known_since for each in timings), default=0.0)
        collectives = sorted((c for each in timings for c in each.collectives), key=lambda c: c[0])
        starts = [began for began, _ in collectives]
        new: list[tuple[float, float]] = []
        unfinished: list[tuple[float, float]] = []
        for began, ended in self._steps:
            first, end = bisect.bisect_left(starts, began), bisect.bisect_left(starts, ended)
            inside = collectives[first:end]
            seconds = sum(each or 0.0 for _, each in inside)
            running = [start for start, each in inside if each is None]
            if math.isnan(seconds):  # As in a pipeline, whose ranks do not all wait alike.
                continue
            if known_since > began:  # The step has more collectives than the records hold.
                if (part := min(running, default=ended) - known_since) > 0 and seconds:
                    new.append((seconds * (ended - began) / part, ended - began))
            elif running:  # The GPU is behind the CPU.
                unfinished.append((began, ended))
            else:
                new.append((seconds, ended - began))
        self._steps = deque(unfinished[-LEAST_STEPS:], maxlen=_MOST_STEPS)
        self._measured = (self._measured + new)[-max(len(new), LEAST_STEPS) :]
        if not new or len(self._measured) < LEAST_STEPS:
            return None
        in_collectives, in_all = zip(*self._measured, strict=True)
        lower, median, upper = statistics.quantiles(in_collectives, method="inclusive")
        return CollectiveSeconds(lower, median, upper, statistics.median(in_all), latest)
