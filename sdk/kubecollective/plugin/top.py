"""`kubectl collective top`: each rank's step, speed, wait and memory, live."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from kubecollective.api import CollectiveGroup
from kubecollective.client import progress, readiness
from kubecollective.client.coordinator import CoordinatorClient
from kubecollective.client.group_resource import GroupResource
from kubecollective.client.progress import RankProgress
from kubecollective.errors import Error
from kubecollective.plugin import figures

_REFRESH_SECONDS = 1.0
_ANSWER_SECONDS = 5.0
_BARS = "▁▂▃▄▅▆▇█"
#: A rank that is late by this share of a step gets the tallest bar in the map.
_TALLEST = 0.2
_MAP_WIDTH, _MAP_HEIGHT = 64, 8
_NUMBERS = ("RANK", "STEP", "STEP TIME", "WAITING", "MEMORY", "GPU MEMORY")


@dataclass(frozen=True)
class View:
    group: CollectiveGroup
    ranks: Sequence[RankProgress] = ()
    #: Why there are no ranks.
    note: str = ""


def views(resource: GroupResource, role: str) -> Iterator[View]:
    """Yield the present state each time. Looking never wakes an idle group."""
    coordinator = CoordinatorClient(resource)
    while True:
        group = resource.read()
        status = group.status
        if status.completion_time:
            yield View(group, note="It has finished. `kubectl collective history` shows its time.")
        elif status.condition("Suspended") or not (
            status.coordinator and status.coordinator.address
        ):
            yield View(group, note=readiness.describe_progress(group))
        else:
            try:
                yield View(group, progress.read(coordinator, role, _ANSWER_SECONDS))
            except (Error, TimeoutError) as error:
                yield View(group, note=f"No live figures: {error}")


def follow(views: Iterator[View], console: Console) -> None:
    """Redraw until the group has finished, or Ctrl-C is pressed."""
    with Live(console=console, auto_refresh=False) as live:
        for view in views:
            live.update(render(view, console), refresh=True)
            if view.group.status.completion_time:
                return
            time.sleep(_REFRESH_SECONDS)


def render(view: View, console: Console) -> RenderableType:
    """In a terminal that is too short for all ranks, it shows a map of them, and the slowest."""
    lines, ranks = list(_heading(view)), view.ranks
    if not ranks:
        return Group(*lines, Text(view.note or "No rank is running."))
    room = console.height - sum(len(line.wrap(console, console.width)) for line in lines) - 3
    if console.is_terminal and len(ranks) > room:
        late = _lateness(ranks)
        more = [Text(), *_map(ranks, late)] if any(late) else []
        worst = sorted(range(len(ranks)), key=lambda i: (not ranks[i].straggler, -late[i]))
        shown = [ranks[index] for index in worst[: max(room - len(more) - 1, 1)]]
        rest = Text(f"and {len(ranks) - len(shown):,} more. --once lists all.", "dim")
        return Group(*lines, *more, Text(), _table(shown, ranks), rest)
    return Group(*lines, Text(), _table(ranks, ranks))


def listing(view: View) -> RenderableType:
    """Every rank, however many there are."""
    body = (
        _table(view.ranks, view.ranks) if view.ranks else Text(view.note or "No rank is running.")
    )
    return Group(*_heading(view), Text(), body)


def _heading(view: View) -> Iterator[Text]:
    status = view.group.status
    known = status.progress
    restarts = f"{status.restarts}/{view.group.spec.recovery.max_restarts}"
    yield figures.title(view.group).append(f"  {status.world_size:,} ranks, restarts {restarts}")
    if counting := [rank for rank in view.ranks if rank.step is not None]:
        counting = [rank for rank in counting if rank.role == counting[0].role]
        step_times = [rank.step_seconds for rank in counting if rank.step_seconds]
        pace = statistics.median(step_times or [0])
        since = min(rank.seconds_since_step or 0 for rank in counting)
        parts = [f"Step {max(rank.step or 0 for rank in counting):,}"]
        parts += [f"{figures.duration(pace)} each"] * bool(pace)
        if known and known.goodput_percent is not None:
            parts.append(f"goodput {known.goodput_percent}%")
        if since > max(3 * pace, 5):
            parts.append(f"the last one {figures.duration(since)} ago")
        yield Text(", ".join(parts))
    elif view.ranks:
        yield Text("No step yet. A loop without a torch optimizer can call kc.step().")
    if known and known.straggler:
        yield Text.assemble(("Straggler: ", "bold red"), known.straggler.describe())
    if known and known.stall:
        yield Text.assemble(("Stall: ", "bold red"), known.stall.message)


def _table(shown: Sequence[RankProgress], ranks: Sequence[RankProgress]) -> RenderableType:
    hidden = {"ROLE"} if ranks[0].role == ranks[-1].role else set()
    hidden |= set() if any(rank.gpu_memory for rank in ranks) else {"GPU MEMORY"}
    rows = [
        {
            "ROLE": rank.role,
            "RANK": str(rank.rank),
            "STEP": figures.count(rank.step),
            "STEP TIME": figures.duration(rank.step_seconds),
            "WAITING": figures.duration(rank.waiting_seconds),
            "MEMORY": figures.size(rank.memory),
            "GPU MEMORY": figures.size(rank.gpu_memory),
            "NODE": rank.node,
            "POD": rank.pod,
        }
        for rank in shown
    ]
    columns = [name for name in rows[0] if name not in hidden]
    cells = (
        [Text(row[name], "bold red" if rank.straggler else "") for name in columns]
        for rank, row in zip(shown, rows, strict=True)
    )
    return figures.table(columns, cells, _NUMBERS)


def _lateness(ranks: Sequence[RankProgress]) -> list[float]:
    """For each rank, the share of a step by which it waits less than its role's usual rank."""
    waits: dict[str, list[float]] = {}
    for rank in ranks:
        if rank.waiting_seconds is not None:
            waits.setdefault(rank.role, []).append(rank.waiting_seconds)
    usual = {role: statistics.median_high(each) for role, each in waits.items()}
    return [
        max(usual[rank.role] - rank.waiting_seconds, 0) / rank.step_seconds
        if rank.waiting_seconds is not None and rank.step_seconds
        else 0.0
        for rank in ranks
    ]


def _map(ranks: Sequence[RankProgress], late: Sequence[float]) -> Iterator[Text]:
    each = -(-len(ranks) // (_MAP_WIDTH * _MAP_HEIGHT))
    what = "each rank" if each == 1 else f"the slowest of each {each} ranks"
    yield Text(f"How late {what} is. A full bar is {_TALLEST:.0%} of a step.", "dim")
    for first in range(0, len(ranks), each * _MAP_WIDTH):
        line = Text.assemble((f"{ranks[first].rank:>4} ", "dim"))
        for start in range(first, min(first + each * _MAP_WIDTH, len(ranks)), each):
            share = min(max(late[start : start + each]) / _TALLEST, 1.0)
            style = "red" if share >= 0.5 else "yellow" if share >= 0.25 else "green"
            line.append(_BARS[round(share * (len(_BARS) - 1))], style)
        yield line
