"""A group as a table of its pods, in HTML and as text, for IPython to show."""

from __future__ import annotations

import html
import threading
from collections.abc import Iterator, Sequence
from concurrent import futures
from typing import TYPE_CHECKING

from kubecollective.client.locator import Locator

if TYPE_CHECKING:
    from kubecollective.api import CollectiveGroup

_COLUMNS = ("Node", "Role", "Ranks", "Pod")
_MAX_ROWS = 32
#: Showing a value must not hold up a notebook for as long as a request may take.
_READ_SECONDS = 3.0

_Row = tuple[str, str, str, str]


def mime_bundle(locator: Locator, role: str = "") -> dict[str, str]:
    """Read the group's status, and return its table by MIME type. With `role`, only that role's."""
    title = f"Group {locator.namespace}/{locator.name}{f', role {role}' if role else ''}"
    rows: list[_Row] = []
    try:
        group = _read(locator)
    except Exception as error:
        notes = [f"Its status cannot be read: {error}"]
    else:
        rows = [row for row in pod_rows(group) if role in ("", row[1])]
        notes = list(_notes(group))
        if len(rows) > _MAX_ROWS:
            notes.append(f"The table has the first {_MAX_ROWS} of {len(rows)} pods.")
    lines = list(map(_printable, (title, *notes)))
    table = [tuple(map(_printable, row)) for row in (_COLUMNS, *rows[:_MAX_ROWS])] if rows else []
    return {"text/plain": _as_text(lines, table), "text/html": _as_html(lines, table)}


def pod_rows(group: CollectiveGroup) -> Iterator[_Row]:
    """The node, the role, the ranks and the name of each worker pod."""
    ranks_per_pod = {role.role: role.ranks for role in group.spec.workers}
    for role in group.status.workers:
        for pod in sorted(role.pods, key=lambda pod: pod.first_rank):
            first, last = pod.first_rank, pod.first_rank + ranks_per_pod.get(role.role, 1) - 1
            yield pod.node, role.role, f"{first}-{last}" if last > first else str(first), pod.name
        for spare in role.spares or ():
            yield spare.node, role.role, "spare" if spare.ready else "not ready", spare.name


def _read(locator: Locator) -> CollectiveGroup:
    answer: futures.Future[CollectiveGroup] = futures.Future()

    def read() -> None:
        try:
            answer.set_result(locator.read())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=read, daemon=True).start()
    if not futures.wait([answer], _READ_SECONDS).done:
        raise TimeoutError(f"no answer within {_READ_SECONDS:g} s")
    return answer.result()


def _notes(group: CollectiveGroup) -> Iterator[str]:
    from kubecollective.client import readiness  # It needs pydantic, which a group's pod may lack.

    status = group.status
    if readiness.is_true(group, "Ready"):
        yield (
            f"{status.phase}: {status.ready_ranks}/{status.world_size} ranks, backend "
            f"{status.backend}, epoch {status.epoch}, restarts {status.restarts}"
        )
    else:
        yield readiness.describe_progress(group)
    if status.last_failure:
        yield f"Last failure: {readiness.describe_failure(status.last_failure)}"


def _printable(text: str) -> str:
    """Keep the text on one line, and keep it from sending commands to a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _as_text(lines: Sequence[str], table: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join([*lines, *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)])


def _as_html(lines: Sequence[str], table: Sequence[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        start = f'<{tag} style="text-align: left">'
        return f"<tr>{''.join(f'{start}{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

    title, *notes = map(html.escape, lines)
    content = f"<p>{'<br>'.join([f'<b>{title}</b>', *notes])}</p>"
    if table:
        body = "".join(row("td", cells) for cells in table[1:])
        content += f"<table><thead>{row('th', table[0])}</thead><tbody>{body}</tbody></table>"
    # Without these classes, Jupyter would typeset what stands between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'
