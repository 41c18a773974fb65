"""Decides how often ranks poll each other, and how often they take a snapshot. It reads no clock.

A snapshot's cost is measured, as the time by which the steps beside it took longer than usual. That
includes what it takes from them in CPU time and bandwidth, which depends on the machine.
"""

from __future__ import annotations

import math
import statistics
from collections import deque
from dataclasses import dataclass

#: The share of the time that snapshots may take, and that polls may.
SNAPSHOT_SHARE = 0.018
POLL_SHARE = 0.002
#: Polls are at least so far apart, unless that is more than so many steps.
_POLL_SECONDS = 0.2
_MAX_STEPS_BETWEEN_POLLS = 100
#: After so many snapshots with no step between them, one goes without, to show what is usual.
_MAX_IN_A_ROW = 16


@dataclass
class _Taken:
    #: The steps beside a snapshot, and their time with the snapshot's own.
    steps: int = 0
    seconds: float = 0.0
    #: It has cost at least the time for which it blocked, and at most the time that it lasted.
    least: float = 0.0
    most: float = 0.0

    def cost(self, usual_step: float) -> float:
        return max(self.least, min(self.seconds - self.steps * usual_step, self.most))


class Pace:
    def __init__(self) -> None:
        self.steps_between_polls = 1
        self._step_seconds: deque[float] = deque(maxlen=31)
        self._poll_seconds: deque[float] = deque(maxlen=9)
        self._taken: deque[_Taken] = deque(maxlen=9)
        self._taking: _Taken | None = None
        self._since_snapshot = math.inf
        self._in_a_row = 0

    @property
    def interval(self) -> float:
        """The least seconds from one snapshot to the next. 0 until one has been measured."""
        if not (self._taken and self._step_seconds):
            return 0.0
        usual = statistics.median(self._step_seconds)
        return statistics.median(taken.cost(usual) for taken in self._taken) / SNAPSHOT_SHARE

    @property
    def is_due(self) -> bool:
        ready = bool(self._step_seconds) and not self._taking and self._in_a_row < _MAX_IN_A_ROW
        return ready and self._since_snapshot >= self.interval

    def polled(self, steps: int, seconds: float, poll_seconds: float) -> None:
        """So many steps took so long since the last poll, which itself took `poll_seconds`."""
        self._since_snapshot += seconds
        if self._taking:
            self._taking.steps += steps
            self._taking.seconds += seconds
        else:
            self._step_seconds.append(seconds / steps)
            self._in_a_row = 0
        self._poll_seconds.append(poll_seconds)
        apart = max(statistics.median_low(self._poll_seconds) / POLL_SHARE, _POLL_SECONDS)
        # The latest steps count, so that polls keep up when steps suddenly get slow.
        wanted = round(apart / max(seconds / steps, 1e-6))
        self.steps_between_polls = max(1, min(wanted, 2 * steps, _MAX_STEPS_BETWEEN_POLLS))

    def snapshot_began(self) -> None:
        self._taking, self._since_snapshot = _Taken(), 0.0
        self._in_a_row += 1

    def snapshot_ended(self, blocking_seconds: float, seconds: float) -> None:
        assert self._taking
        self._taking.least, self._taking.most = blocking_seconds, seconds
        self._taken.append(self._taking)
        self._taking = None
