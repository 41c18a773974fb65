"""Formats times, sizes and tables for a terminal. What is not known is a dash."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable, Sequence

from rich.table import Table
from rich.text import Text

from kubecollective.api import CollectiveGroup
from kubecollective.api.times import seconds as unix_time

_PHASE_STYLES = {"Ready": "green", "Succeeded": "green", "Failed": "red"}


def title(group: CollectiveGroup) -> Text:
    name = f"{group.metadata.namespace}/{group.metadata.name}"
    return Text.assemble((name, "bold"), "  ", phase(group))


def phase(group: CollectiveGroup) -> Text:
    name = group.status.phase or "Pending"
    return Text(name, f"bold {_PHASE_STYLES.get(name, 'yellow')}")


def table(
    columns: Sequence[str], rows: Iterable[Sequence[str | Text]], numbers: Collection[str] = ()
) -> Table:
    """The columns in `numbers` are aligned to the right. The others may be cut to fit."""
    made = Table(box=None, pad_edge=False)
    for name in columns:
        is_number = name in numbers
        made.add_column(name, justify="right" if is_number else "left", no_wrap=is_number)
    for row in rows:
        made.add_row(*(_one_line(Text(cell) if isinstance(cell, str) else cell) for cell in row))
    return made


def count(value: int | None) -> str:
    return "-" if value is None else f"{value:,}"


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}%"


def size(value: int | None) -> str:
    if not value:
        return "-"
    return f"{value / 2**30:.1f} GiB" if value >= 2**30 else f"{value / 2**20:.0f} MiB"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 0.9995:
        return f"{seconds * 1000:.{1 if 0 < seconds < 0.01 else 0}f} ms"
    if seconds < 99.95:
        return f"{seconds:.{2 if seconds < 9.995 else 1}f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 100:
        return f"{minutes}m{rest:02}s"
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours < 48 else f"{hours // 24}d{hours % 24:02}h"


def age(timestamp: str) -> str:
    seconds = max(int(time.time() - unix_time(timestamp)), 0)
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length}{unit}"
    return f"{seconds}s"


def clock(timestamp: str | None) -> str:
    """The local time, with the day unless that is today."""
    if timestamp is None:
        return "-"
    moment = time.localtime(unix_time(timestamp))
    return time.strftime(
        "%H:%M:%S" if moment[:3] == time.localtime()[:3] else "%b %d %H:%M", moment
    )


def _one_line(text: Text) -> Text:
    text.no_wrap, text.overflow = True, "ellipsis"
    return text
