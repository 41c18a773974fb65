"""Works out from `status.history` where a role's time went. All functions are pure."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from kubecollective.api.status import GroupStatus
from kubecollective.api.times import seconds
from kubecollective.api.training import Attempt, EarlierAttempts, History, TimeSpent


class Timeline:
    """One role's time, from the start of the history until `now`."""

    def __init__(self, history: History, role: str, now: float) -> None:
        self.attempts = [attempt for attempt in history.attempts if attempt.role == role]
        start = EarlierAttempts(role=role, end_time=history.start_time)
        self.earlier = next((each for each in history.earlier if each.role == role), start)
        self._trains = any(map(_has_steps, self.attempts)) or self.earlier.seconds.training > 0
        #: For each attempt, its time with the wait before it.
        self.spent: list[TimeSpent] = []
        free, queued = seconds(self.earlier.end_time), self.earlier.seconds.queue
        for index, attempt in enumerate(self.attempts):
            began = seconds(attempt.start_time)
            wait = _wait(began - free, attempt.queued_seconds - queued)
            free, queued = max(seconds(attempt.end_time) or now, began), attempt.queued_seconds
            self.spent.append(add([wait, self._inside(attempt, free, self.attempts[index + 1 :])]))
        queued_now = now - seconds(history.queued_since) if history.queued_since else 0.0
        #: The time since the last attempt ended.
        self.waiting = _wait(now - free, history.queued_seconds + queued_now - queued)

    @property
    def total(self) -> TimeSpent:
        return add([self.earlier.seconds, *self.spent, self.waiting])

    @property
    def admitted_seconds(self) -> float:
        """The time outside a queue."""
        total = self.total
        return float(sum(vars(total).values()) - total.queue)

    @property
    def goodput(self) -> float | None:
        """The share of the time outside a queue that went into kept steps. None with no steps."""
        admitted = self.admitted_seconds
        return self.total.training / admitted if self._trains and admitted > 0 else None

    def lost_seconds(self, failures: Sequence[float], finished: float) -> list[float | None]:
        """What each failure has cost, or None while that is not known yet.

        `failures` are times in order, and `finished` is when the group ended, or 0. A job loses the
        time from the last step that it keeps to the start of the next. Failures with no step
        between them share that time. Without steps, the time until it is ready again is lost.
        """
        lost: list[float | None] = []
        for index, failed in enumerate(failures):
            before = [a for a in self.attempts if seconds(a.start_time) < failed]
            after = self.attempts[len(before) :]
            resumed = next(filter(_has_steps, after), None)
            if self._trains:
                end = seconds(resumed.first_step_time) if resumed else 0.0
            else:
                end = next((seconds(a.ready_time) for a in after if a.ready_time), 0.0)
            start, last = failed, next(filter(_has_steps, reversed(before)), None)
            if last and not (index and failures[index - 1] > seconds(last.start_time)):
                start = min(_time_of_step(last, resumed.from_step if resumed else None), failed)
            if not (end := end or finished):
                lost.append(None)
            else:
                lost.append(max(min([end, *failures[index + 1 : index + 2]]) - start, 0.0))
        return lost

    def _inside(self, attempt: Attempt, end: float, later: Sequence[Attempt]) -> TimeSpent:
        began = seconds(attempt.start_time)
        ready = _between(began, seconds(attempt.ready_time) or end, end)
        if not _has_steps(attempt):
            rest = {"startup" if self._trains else "other": end - ready}
            return TimeSpent(formation=ready - began, **rest)
        resumed_from = [each.from_step or 0 for each in later if _has_steps(each)]
        first = _between(ready, seconds(attempt.first_step_time), end)
        last = _between(first, seconds(attempt.last_step_time), end)
        in_steps = min(attempt.training_seconds or 0.0, last - first)
        # After a lost coordinator, the next attempt tells of steps that were never reported.
        unseen = _between(last, _time_of_step(attempt, next(iter(resumed_from), None)), end) - last
        done, from_step = attempt.to_step or 0, attempt.from_step or 0
        redone = max(done - min([done, *resumed_from]), 0) / max(done - from_step, 1)
        return TimeSpent(
            formation=ready - began,
            startup=first - ready,
            training=in_steps * (1 - min(redone, 1)) + unseen,
            redone=in_steps * min(redone, 1),
            pauses=last - first - in_steps,
            other=end - last - unseen,
        )


def as_of(status: GroupStatus) -> float:
    """The time up to which the status tells of the attempts."""
    attempts = status.history.attempts if status.history else []
    times = [time for a in attempts for time in (a.start_time, a.ready_time, a.end_time)]
    return max(map(seconds, [*times, status.progress.time if status.progress else None]))


def add(parts: Iterable[TimeSpent]) -> TimeSpent:
    parts = list(parts)
    return TimeSpent(**{n: sum(getattr(p, n) for p in parts) for n in TimeSpent.model_fields})


def _has_steps(attempt: Attempt) -> bool:
    return attempt.last_step_time is not None


def _time_of_step(attempt: Attempt, step: int | None) -> float:
    """When an attempt ended a step, by default its last. Others go by its usual pace."""
    if attempt.saved_step_time and step == attempt.saved_step:
        return seconds(attempt.saved_step_time)
    last, done = seconds(attempt.last_step_time), attempt.to_step or 0
    pace = (attempt.training_seconds or 0.0) / max(done - (attempt.from_step or 0), 1)
    return last if step is None else last + (step - done) * pace


def _wait(length: float, queued: float) -> TimeSpent:
    queue = _between(0.0, queued, max(length, 0.0))
    return TimeSpent(queue=queue, pods=max(length, 0.0) - queue)


def _between(least: float, value: float, most: float) -> float:
    """The clocks of two pods may differ a little, and no time may come out negative."""
    return max(least, min(value, most))
