"""`kubectl collective wait`: waits for a condition, and prints the group's progress."""

from __future__ import annotations

from rich.console import Console
from rich.text import Text

from kubecollective.api import CollectiveGroup
from kubecollective.client import readiness
from kubecollective.client.group_resource import GroupResource
from kubecollective.plugin import status


class ProgressPrinter:
    """Prints a group's progress whenever it changes, and the last failure if the group is
    blocked."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self.latest = ""

    def show(self, group: CollectiveGroup) -> None:
        if (line := readiness.describe_progress(group)) != self.latest:
            self.latest = line
            self._console.print(Text(line, "dim"), soft_wrap=True)
        if readiness.blocked_reason(group) and group.status.last_failure:
            status.show_failure(group.status.last_failure, self._console)


def wait(
    resource: GroupResource, condition: str, timeout: float, console: Console
) -> CollectiveGroup:
    progress = ProgressPrinter(console)
    with console.status("") as spinner:

        def on_poll(group: CollectiveGroup) -> None:
            progress.show(group)
            spinner.update(Text(progress.latest))

        return resource.wait(condition, timeout, on_poll)
