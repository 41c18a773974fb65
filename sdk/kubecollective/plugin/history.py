"""`kubectl collective history`: the attempts as a timeline, and where the time went."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.text import Text

from kubecollective.api import Attempt, CollectiveGroup, Failure, TimeSpent
from kubecollective.api.timeline import Timeline, as_of
from kubecollective.api.times import seconds
from kubecollective.errors import Error
from kubecollective.plugin import figures

#: For each field of `TimeSpent`: its name, and its mark and colour in the timeline.
_KINDS = {
    "queue": ("queue", "·", "white"),
    "pods": ("pods", "░", "blue"),
    "formation": ("formation", "▒", "cyan"),
    "startup": ("start-up", "▓", "yellow"),
    "training": ("kept steps", "█", "green"),
    "pauses": ("pauses", "=", "magenta"),
    "redone": ("redone steps", "x", "red"),
    "other": ("no steps", "-", "white"),
}
_MOST_WIDTH = 120


def timelines(group: CollectiveGroup, role: str) -> dict[str, Timeline]:
    """The timeline of one role, or with "" of each."""
    status = group.status
    if status.history is None:
        raise Error(f"group {group.metadata.name} has no history yet")
    # The steps since the status was written are not in it, and are no idle time.
    stepping = any(a.last_step_time and not a.end_time for a in status.history.attempts)
    now = as_of(status) if stepping or status.completion_time else time.time()
    roles = (each.role for each in group.spec.workers if role in ("", each.role))
    return {name: Timeline(status.history, name, now) for name in roles}


def to_json(group: CollectiveGroup, timelines: dict[str, Timeline]) -> dict[str, Any]:
    roles = [
        {
            "role": name,
            "goodputPercent": each.goodput and round(100 * each.goodput, 1),
            "seconds": _rounded(each.total),
            "earlierAttempts": each.earlier.count,
            "attempts": [
                attempt.to_dict() | {"seconds": _rounded(spent)}
                for attempt, spent in zip(each.attempts, each.spent, strict=True)
            ],
        }
        for name, each in timelines.items()
    ]
    return {"roles": roles, "failures": [failure.to_dict() for failure in group.status.failures]}


def show(group: CollectiveGroup, timelines: dict[str, Timeline], console: Console) -> None:
    for index, (name, timeline) in enumerate(timelines.items()):
        heading = figures.title(group).append(f"  role {name}" * (len(group.spec.workers) > 1))
        if timeline.goodput is not None:
            heading.append(f"  goodput {timeline.goodput:.0%}")
        console.print("\n" * bool(index), heading, "\n", sep="")
        if timeline.attempts:
            columns = ("#", "START", "END", "STEPS", "OUTCOME", "LOST")
            console.print(figures.table(columns, _rows(group, timeline), ("#", "LOST")))
            console.print()
            console.print(*_bars(timeline, min(console.width, _MOST_WIDTH)), sep="\n")
            console.print()
        console.print(
            figures.table(("WHERE", "TIME", "SHARE"), _totals(timeline), ("TIME", "SHARE"))
        )


def _rows(group: CollectiveGroup, timeline: Timeline) -> Iterator[list[str | Text]]:
    if count := timeline.earlier.count:
        yield [f"1-{count}" if count > 1 else "1", "", figures.clock(timeline.earlier.end_time)]
    for number, attempt in enumerate(timeline.attempts, count + 1):
        failure = _failure_of(group, attempt)
        steps = f"{attempt.from_step:,} to {attempt.to_step:,}" if attempt.last_step_time else "-"
        outcome = attempt.outcome or "running"
        if failure:
            who = f", rank {failure.rank}" * (failure.rank is not None)
            outcome = failure.reason + who + f" on {failure.node}" * bool(failure.node)
        yield [
            str(number),
            figures.clock(attempt.start_time),
            figures.clock(attempt.end_time),
            steps,
            Text(outcome, "red" if failure else ""),
            figures.duration(failure.lost_seconds) if failure else "",
        ]


def _failure_of(group: CollectiveGroup, attempt: Attempt) -> Failure | None:
    if attempt.outcome in (None, "Succeeded", "Stopped"):
        return None
    own = (f for f in reversed(group.status.failures) if f.role in (None, attempt.role))
    return next((f for f in own if seconds(f.time) > seconds(attempt.start_time)), None)


def _bars(timeline: Timeline, width: int) -> Iterator[Text]:
    """One line for each attempt, all on the same scale."""
    label = len(str(timeline.earlier.count + len(timeline.attempts)))
    total = sum(value for spent in timeline.spent for _, value in spent)
    scale, position = (width - label - 3) / (total or 1), 0.0
    for number, spent in enumerate(timeline.spent, timeline.earlier.count + 1):
        line = Text(f"{number:>{label}}  " + " " * round(position))
        for kind, (_, mark, style) in _KINDS.items():
            start, position = position, position + getattr(spent, kind) * scale
            line.append(mark * (round(position) - round(start)), style)
        yield line if line.spans else line.append("|")


def _totals(timeline: Timeline) -> Iterator[list[str | Text]]:
    """The shares are of the time outside a queue, as goodput is."""
    total, admitted = timeline.total, timeline.admitted_seconds
    for kind, (name, mark, style) in _KINDS.items():
        if (value := getattr(total, kind)) >= 0.05:
            share = "" if kind == "queue" else figures.percent(100 * value / admitted)
            yield [Text.assemble((mark, style), " ", name), figures.duration(value), share]


def _rounded(spent: TimeSpent) -> dict[str, float]:
    return {name: round(value, 3) for name, value in spent}
