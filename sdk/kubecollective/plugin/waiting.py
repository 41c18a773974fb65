"""`wait`: shows each step of a group on its way to a condition."""

from __future__ import annotations

from rich.console import Console
from rich.text import Text

from kubecollective.api import CollectiveGroup
from kubecollective.client import readiness
from kubecollective.client.stored import StoredGroup
from kubecollective.plugin import status


class Steps:
    """Prints where a group stands whenever that changes, and the failure that ends it."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self.latest = ""

    def show(self, group: CollectiveGroup) -> None:
        if (line := readiness.progress(group)) != self.latest:
            self.latest = line
            self._console.print(Text(line, "dim"), soft_wrap=True)
        if readiness.hopeless(group) and group.status.last_failure:
            status.show_failure(group.status.last_failure, self._console)


def wait(
    resource: StoredGroup, condition: str, timeout: float, console: Console
) -> CollectiveGroup:
    steps = Steps(console)
    with console.status("") as spinner:

        def on_look(group: CollectiveGroup) -> None:
            steps.show(group)
            spinner.update(Text(steps.latest))

        return resource.wait(condition, timeout, on_look)
