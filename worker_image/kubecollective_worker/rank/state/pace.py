"""Decides how often ranks poll each other, and how often they take a snapshot. It reads no clock.

A snapshot's cost is measured, as the time by which the steps beside it took longer than usual. That
includes what it takes from them in CPU time and bandwidth, which depends on the machine.
"""

from __future__ import annotations

import math
import statistics
from collections import deque
from dataclasses import dataclass

#: The share of the time that snapshots may take, and that polls may. It leaves room below the 3%
#: that is promised, since some snapshots cost much more than the median one.
SNAPSHOT_SHARE = 0.015
POLL_SHARE = 0.002
#: The bounds on the time between polls. A planned stop waits for the next one.
_LEAST_POLL_SECONDS, _MOST_POLL_SECONDS = 0.2, 3.0
_MAX_STEPS_BETWEEN_POLLS = 100
#: After so many snapshots with no step between them, one goes without, to show what is usual.
_MAX_IN_A_ROW = 16


@dataclass
class _Taking:
    #: The time of a step just before it. On a busy machine that drifts.
    usual_step: float
    #: By how much the steps beside it have taken longer, with its own time.
    excess: float = 0.0


class Pace:
    def __init__(self) -> None:
        self._step_seconds: deque[float] = deque(maxlen=5)
        self._poll_seconds: deque[float] = deque(maxlen=9)
        self._costs: deque[float] = deque(maxlen=15)
        self._taking: _Taking | None = None
        #: For how long the latest snapshot has lasted.
        self._lasting = 0.0
        #: It doubles at each poll, because the first steps say little about the later ones.
        self._most_steps = 1
        self._since_snapshot = math.inf
        self._in_a_row = 0

    @property
    def interval(self) -> float:
        """The least seconds from one snapshot to the next. 0 until two have been measured."""
        costs = self._costs
        return statistics.median_low(costs) / SNAPSHOT_SHARE if len(costs) > 1 else 0.0

    @property
    def is_due(self) -> bool:
        ready = bool(self._step_seconds) and not self._taking and self._in_a_row < _MAX_IN_A_ROW
        return ready and self._since_snapshot >= self.interval

    @property
    def steps_between_polls(self) -> int:
        if not self._step_seconds:
            return 1
        # The latest steps count, so that polls keep up when steps suddenly get slow.
        step = max(self._step_seconds[-1], statistics.median(self._step_seconds), 1e-6)
        affordable = statistics.median_low(self._poll_seconds) / POLL_SHARE
        apart = min(max(affordable, _LEAST_POLL_SECONDS), _MOST_POLL_SECONDS)
        if self._taking:  # Steps after its end would only add noise to its cost.
            apart = min(apart, max(self._lasting, self._since_snapshot) / 2)
        elif self._since_snapshot < self.interval:
            apart = min(apart, self.interval - self._since_snapshot + step / 2)
        return max(1, min(round(apart / step), self._most_steps))

    def polled(self, steps: int, seconds: float, poll_seconds: float) -> None:
        """So many steps took so long since the last poll, which itself took `poll_seconds`."""
        self._since_snapshot += seconds
        self._poll_seconds.append(poll_seconds)
        self._most_steps = min(2 * self._most_steps, _MAX_STEPS_BETWEEN_POLLS)
        if self._taking:
            self._taking.excess += seconds - steps * self._taking.usual_step
        else:
            self._step_seconds.append(seconds / steps)
            self._in_a_row = 0

    def snapshot_began(self) -> None:
        self._taking, self._since_snapshot = _Taking(statistics.median(self._step_seconds)), 0.0
        self._in_a_row += 1

    def snapshot_ended(self, blocking_seconds: float, seconds: float) -> None:
        """It has cost at least the time for which it blocked, and at most all that it lasted."""
        assert self._taking
        self._costs.append(max(blocking_seconds, min(self._taking.excess, seconds)))
        self._taking, self._lasting = None, seconds
