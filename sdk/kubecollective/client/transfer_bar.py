"""A transfer's progress bar, on a terminal or in a notebook. Elsewhere nothing is shown."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from typing import Any

from kubecollective_worker.contracts.text import plain

#: Is given the bytes that are done, and how many there are in all.
Show = Callable[[int, int], None]


@contextlib.contextmanager
def transfer_bar(label: str) -> Iterator[Show]:
    in_notebook = _in_notebook()
    # A group's own pods have the client, but need not have rich.
    if not ((in_notebook or sys.stderr.isatty()) and importlib.util.find_spec("rich")):
        yield lambda done, total: None
        return

    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task(plain(label))
    output: Any = None

    def show(done: int, total: int) -> None:
        nonlocal output
        bar.update(task, completed=done, total=max(done, total))
        if not in_notebook:
            bar.refresh()
        elif output:
            output.update(bar.make_tasks_table(bar.tasks))
        else:  # rich's own way would need ipywidgets.
            display = importlib.import_module("IPython.display").display
            output = display(bar.make_tasks_table(bar.tasks), display_id=True)

    with contextlib.nullcontext() if in_notebook else bar:
        yield show


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")
