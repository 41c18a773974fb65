"""Decides when a rank reads its flight recorder, which stops it for about 20 ms.

A new straggler makes every rank's steps longer. So the recorder is read often only after the
steps have changed. All ranks go by the clock, so that the others need not wait for each in turn.
"""

from __future__ import annotations

import math
import statistics
from collections import deque

from kubecollective_worker.rank.training.collective_time import LEAST_STEPS

#: The time between two readings after a change. Otherwise it is `_STEADY_FACTOR` times that.
PERIOD_SECONDS = 4.0
_STEADY_FACTOR = 8
#: If two readings in a row cost more than this share of the period, the period is doubled.
_MOST_COST = 0.01
#: Somewhat less than the change that a straggler makes.
_CHANGE = 0.08
_MOST_STEPS = 512


class Schedule:
    def __init__(self) -> None:
        self._period = PERIOD_SECONDS
        #: The times of the steps in this period.
        self._steps: deque[float] = deque(maxlen=_MOST_STEPS)
        #: Their medians in the last two that were measured. The last may hold half of a change.
        self._earlier = deque([0.0], maxlen=2)
        self._last_cost = 0.0
        self._period_ends = self._changing_until = self._steady_due = 0.0

    def ends_period(self, now: float, step_seconds: float) -> bool:
        """Note a step that has just ended."""
        self._steps.append(step_seconds)
        return now >= self._period_ends

    def is_due(self, now: float) -> bool:
        """Begin the next period, and return whether to measure the one that has ended."""
        usual = statistics.median(self._steps)
        self._steps.clear()
        self._period_ends = _next_multiple(now, self._period)
        if not all(math.isclose(usual, each, rel_tol=_CHANGE) for each in self._earlier):
            # Long enough for two whole measurements after this one.
            self._changing_until = now + max(2.5 * self._period, 2 * LEAST_STEPS * usual)
        if self._earlier[-1] and self._changing_until < now < self._steady_due:
            return False
        self._earlier.append(usual)
        self._steady_due = _next_multiple(now, _STEADY_FACTOR * self._period)
        return True

    def measured(self, cost_seconds: float) -> None:
        """One costly reading means little: a full garbage collection may have fallen into it."""
        cost, self._last_cost = min(cost_seconds, self._last_cost), cost_seconds
        self._period = PERIOD_SECONDS
        while cost > _MOST_COST * self._period:
            self._period *= 2


def _next_multiple(now: float, seconds: float) -> float:
    return (now // seconds + 1) * seconds
