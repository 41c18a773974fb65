"""Keeps `status.history` and `status.failures`, and works out goodput and lost seconds."""

from __future__ import annotations

from kubecollective.api import Attempt, EarlierAttempts, Failure, GroupStatus, History, TimeSpent
from kubecollective.api.timeline import Timeline, add, as_of
from kubecollective_operator.model.observation import Observation
from kubecollective_operator.model.timestamps import seconds, timestamp
from kubecollective_operator.plan import conditions
from kubecollective_worker.contracts.protocol import (
    MAX_ATTEMPTS,
    MAX_FAILURES,
    AttemptReport,
    Report,
)


def apply_report(observed: Observation, status: GroupStatus, report: Report) -> GroupStatus:
    """Add the attempts that the present coordinator reports."""
    roles = {role.role for role in observed.group.spec.workers}
    reported = [(r.name, a) for r in report.roles if r.name in roles for a in r.attempts]
    if not reported:
        return status
    history = status.history or History(start_time=_time(min(a.began for _, a in reported)))
    attempts = {attempt.epoch: attempt for attempt in history.attempts}
    for role, each in reported:
        known = attempts.get(each.epoch)
        queued = known.queued_seconds if known else history.queued_seconds
        attempts[each.epoch] = _attempt(role, each, queued)
    history = history.model_copy(update={"attempts": [attempts[n] for n in sorted(attempts)]})
    for role in sorted(roles):
        history = _fold_oldest(history, role)
    return conditions.update(status, history=history)


def complete(observed: Observation, status: GroupStatus) -> GroupStatus:
    """Bring all that follows from the rest of a new status up to date."""
    if status.last_failure:
        status = with_failures(status, [status.last_failure])
    if not status.history:
        return status
    history = _time_queue(observed, status, _end_lost_attempts(observed, status, status.history))
    status = conditions.update(status, history=history)
    return _with_goodput(_with_lost_seconds(observed, status, history), history)


def with_failures(status: GroupStatus, new: list[Failure]) -> GroupStatus:
    """Add failures to the list, or replace those of the same time."""
    by_time = {failure.time: failure for failure in status.failures}
    for failure in new:
        known = by_time.get(failure.time)
        lost = known.lost_seconds if known else None
        by_time[failure.time] = failure.model_copy(update={"log_tail": "", "lost_seconds": lost})
    newest_first = sorted(by_time.values(), key=lambda failure: -seconds(failure.time))
    return conditions.update(status, failures=newest_first[:MAX_FAILURES])


def saved_step(status: GroupStatus, role: str) -> int:
    """The last step at which a role's job saved under an earlier coordinator."""
    first_epoch = status.coordinator.first_epoch if status.coordinator else 0
    attempts = status.history.attempts if status.history else []
    earlier = (a for a in reversed(attempts) if a.role == role and a.epoch < first_epoch)
    return next((attempt.saved_step for attempt in earlier if attempt.saved_step), 0)


def _attempt(role: str, report: AttemptReport, queued_seconds: float) -> Attempt:
    has_steps = report.last_step_ended > 0
    return Attempt(
        role=role,
        epoch=report.epoch,
        start_time=_time(report.began),
        ready_time=_time(report.ready),
        end_time=_time(report.ended),
        outcome=report.outcome or None,
        queued_seconds=queued_seconds,
        from_step=report.from_step if has_steps else None,
        to_step=report.to_step if has_steps else None,
        saved_step=report.saved_step or None,
        saved_step_time=_time(report.saved_step_ended),
        first_step_time=_time(report.first_step_began),
        last_step_time=_time(report.last_step_ended),
        training_seconds=round(report.training_seconds, 3) if has_steps else None,
    )


def _fold_oldest(history: History, role: str) -> History:
    """Replace a role's attempts before its last `MAX_ATTEMPTS` with their sum."""
    timeline = Timeline(history, role, now=0.0)
    if not (old := timeline.attempts[:-MAX_ATTEMPTS]):
        return history
    total = add([timeline.earlier.seconds, *timeline.spent[: len(old)]])
    earlier = EarlierAttempts(
        role=role,
        count=timeline.earlier.count + len(old),
        end_time=old[-1].end_time or old[-1].start_time,
        seconds=TimeSpent(**{name: round(value, 3) for name, value in total}),
    )
    return history.model_copy(
        update={
            "attempts": [attempt for attempt in history.attempts if attempt not in old],
            "earlier": [*(each for each in history.earlier if each.role != role), earlier],
        }
    )


def _end_lost_attempts(observed: Observation, status: GroupStatus, history: History) -> History:
    """End the attempts that no coordinator will report on again."""
    recorded, failure = status.coordinator, status.last_failure

    def ended(attempt: Attempt) -> Attempt:
        current = recorded and recorded.instance and attempt.epoch >= recorded.first_epoch
        if attempt.end_time or current:
            return attempt
        if failure and seconds(failure.time) > seconds(attempt.start_time):
            return attempt.model_copy(update={"end_time": failure.time, "outcome": failure.reason})
        return attempt.model_copy(update={"end_time": _time(observed.now), "outcome": "Stopped"})

    return history.model_copy(update={"attempts": list(map(ended, history.attempts))})


def _time_queue(observed: Observation, status: GroupStatus, history: History) -> History:
    admitted = status.condition(conditions.ADMITTED)
    queued = status.phase == "Suspended" or (admitted is not None and admitted.status == "False")
    if queued == bool(history.queued_since):
        return history
    if queued:
        return history.model_copy(update={"queued_since": _time(observed.now)})
    total = round(history.queued_seconds + observed.now - seconds(history.queued_since), 3)
    return history.model_copy(update={"queued_since": None, "queued_seconds": total})


def _with_lost_seconds(observed: Observation, status: GroupStatus, history: History) -> GroupStatus:
    """A failure of the whole group costs what it costs the role that trains."""
    main = status.progress.role if status.progress else observed.group.spec.workers[0].role
    lost: dict[str | None, float | None] = {}
    for role in {failure.role or main for failure in status.failures}:
        timeline = Timeline(history, role, now=0.0)
        # The failure that ended an attempt which is no longer listed keeps its figure.
        listed = timeline.attempts[0].start_time if timeline.earlier.count else history.start_time
        own = [f for f in reversed(status.failures) if f.role in (None, role)]
        own = [failure for failure in own if seconds(failure.time) > seconds(listed)]
        times = [seconds(failure.time) for failure in own]
        costs = timeline.lost_seconds(times, seconds(status.completion_time))
        for failure, cost in zip(own, costs, strict=True):
            if (failure.role or main) == role:
                lost[failure.time] = None if cost is None else round(cost, 1)
    failures = [
        each.model_copy(update={"lost_seconds": lost.get(each.time, each.lost_seconds)})
        for each in status.failures
    ]
    return conditions.update(status, failures=failures)


def _with_goodput(status: GroupStatus, history: History) -> GroupStatus:
    if not status.progress:
        return status
    goodput = Timeline(history, status.progress.role, as_of(status)).goodput
    percent = None if goodput is None else round(100 * goodput)
    progress = status.progress.model_copy(update={"goodput_percent": percent})
    return conditions.update(status, progress=progress)


def _time(moment: float) -> str | None:
    return timestamp(moment, "milliseconds") if moment else None
