"""The public function `local`, which starts a group on this host, and its `LocalGroup`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from kubecollective.api import GroupSpec, validate_spec
from kubecollective.client.connecting import initial_epochs
from kubecollective.client.coordinator import WAIT_SECONDS, CoordinatorClient
from kubecollective.client.group import Group
from kubecollective.client.output import Output, print_line
from kubecollective.local_group import host
from kubecollective.local_group.owned import OwnedResource


def local(
    spec: Mapping[str, Any] | GroupSpec,
    *,
    name: str = "local",
    timeout: float = WAIT_SECONDS,
    output: Output | None = print_line,
) -> LocalGroup:
    """Run a group on this host, with no Kubernetes, and return a client of it once it is Ready.

    The group ends when a `with` block around it does, at `delete()`, or with this process. Until
    then the same name and spec give the same group, so a notebook's cell can run twice.

    `output` gets what the ranks print during this client's calls, and all that a job prints.
    """
    adapted, warning = host.adapt_spec(spec if isinstance(spec, GroupSpec) else validate_spec(spec))
    if warning:
        warnings.warn(warning, stacklevel=2)

    def on_line(role: str, rank: int, pod: str, line: str) -> None:
        if output and adapted.role(role).command:
            output(rank, type(line)(f"{line}\n"))

    if running := OwnedResource.find_running(name, adapted):
        return LocalGroup(running, timeout, output)
    started = OwnedResource.start(name, adapted, on_line)
    try:
        started.wait("Ready", timeout)  # This also fails at once on a broken host, unlike a client.
        return LocalGroup(started, timeout, output)
    except BaseException:
        started.stop()
        raise


class LocalGroup(Group):
    """A client that owns its group: leaving a `with` block deletes the group."""

    def __init__(self, resource: OwnedResource, timeout: float, output: Output | None) -> None:
        coordinator = CoordinatorClient(resource)
        super().__init__(coordinator, initial_epochs(coordinator, resource.spec, timeout), output)
        self._resource = resource
        #: Set KUBECOLLECTIVE_LOCAL to this path, and the plugin and `connect` find the group.
        self.folder = resource.folder.path

    def __enter__(self) -> LocalGroup:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        self._resource.stop()
