"""Counts a rank's steps, and tells the time in them from the pauses between them."""

from __future__ import annotations

import statistics
from collections import deque
from typing import Any

from kubecollective_worker.contracts.progress import Steps

#: A step that seems to take this many times the usual held a pause, as for an evaluation.
PAUSE_FACTOR = 3.0
_RECENT_STEPS = 31
#: The first steps are judged together, once there are enough to know what is usual.
_FIRST_STEPS = 5


class StepCounter:
    def __init__(self, now: float, number: int, earlier: Steps | None = None) -> None:
        """Start with the end of the step `number`. `earlier` is what an earlier script counted."""
        self.step, self.time = number, now
        self.step_began = now
        self._resumed_at, self._first_end, self._earlier = max(number - 1, 0), now, earlier
        self._recent: deque[float] = deque(maxlen=_RECENT_STEPS)
        #: The times of the steps that are not in `_seconds` yet, which may hold pauses.
        self._unjudged: list[float] = []
        self._seconds = 0.0

    def add(self, now: float, number: int | None = None) -> None:
        """Count a step that has just ended."""
        seconds = max(now - self.step_began, 0.0)
        self.step, self.time = self.step + 1 if number is None else number, now
        self.step_began = now
        self._recent.append(seconds)
        self._unjudged.append(seconds)

    def resume(self, now: float) -> None:
        """The time since the latest step was no part of the next."""
        self.step_began = now

    def renumber(self, first: int) -> None:
        """The first step has turned out to have this number."""
        self.step += first - 1 - self._resumed_at
        self._resumed_at = first - 1

    def summary(self, **figures: Any) -> Steps:
        """`figures` are further fields of the result."""
        usual = statistics.median_low(self._recent or [0.0])
        seconds = self._seconds + sum(
            each if each <= PAUSE_FACTOR * usual else usual for each in self._unjudged
        )
        if len(self._recent) >= _FIRST_STEPS:
            self._seconds, self._unjudged = seconds, []
        # Nothing marks where the first step began, so it is taken to be as long as the others.
        own = Steps(
            self._resumed_at,
            self.step,
            self._first_end - usual,
            self.time,
            usual,
            seconds + usual,
            **figures,
        )
        if not (earlier := self._earlier):
            return own
        return own._replace(
            resumed_at=earlier.resumed_at,
            step=earlier.step + own.step - own.resumed_at,
            began=earlier.began,
            training_seconds=earlier.training_seconds + own.training_seconds,
        )
