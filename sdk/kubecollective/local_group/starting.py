"""`local`: starts a group on this host, and ends it with its caller."""

from __future__ import annotations

import atexit
import math
import os
import subprocess
import sys
import uuid
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from kubecollective.api import CollectiveGroup, GroupSpec, Metadata, validate_spec
from kubecollective.api.validation import check_name
from kubecollective.client import readiness
from kubecollective.client.connecting import first_epochs
from kubecollective.client.coordinator import WAIT_SECONDS, Coordinator
from kubecollective.client.group import Group
from kubecollective.client.output import Output, print_line
from kubecollective.client.stored import ticks
from kubecollective.errors import GroupUnavailable
from kubecollective.local_group import host
from kubecollective.local_group.folder import Folder
from kubecollective.local_group.logs import LogFollower, OnLine
from kubecollective.local_group.resource import LocalResource

#: At its start, a group on a cluster waits for these to be mended. A host stays as it is.
_HOST_FAULTS = (
    "ContainerCannotStart",
    "ContainerCrashed",
    "NoBash",
    "NoCUDA",
    "NoRay",
    "NoTorch",
    "OldRay",
)
#: Unlike `-m`, this lets no file in the working folder hide a module of Python's own.
_RUN_OPERATOR = (
    "import sys; sys.path = list(filter(None, sys.path)); "
    "from kubecollective_operator.local.loop import main; main()"
)
#: Beyond `timeouts.teardownSeconds`, for killed processes to give their memory back.
_DYING_SECONDS = 60


def local(
    spec: Mapping[str, Any] | GroupSpec,
    *,
    name: str = "local",
    timeout: float = WAIT_SECONDS,
    output: Output | None = print_line,
) -> LocalGroup:
    """Run a group on this host, with no Kubernetes, and return a client of it once it is Ready.

    The group ends when a `with` block around it does, at `delete()`, or with this process.
    `output` gets what the ranks print during this client's calls, and all that a job prints.
    """
    parsed = spec if isinstance(spec, GroupSpec) else validate_spec(spec)
    jobs = {role.role for role in parsed.workers if role.command}

    def on_line(role: str, rank: int, pod: str, line: str) -> None:
        if output and role in jobs:
            output(rank, f"{line}\n")

    started = OwnedResource.start(
        name, parsed, on_line, lambda text: warnings.warn(text, stacklevel=4)
    )
    try:
        coordinator = Coordinator(started)
        started.wait("Ready", timeout)
        return LocalGroup(coordinator, first_epochs(coordinator, parsed, timeout), output, started)
    except BaseException:
        started.end()
        raise


class OwnedResource(LocalResource):
    """A local group in the process that started it."""

    @classmethod
    def start(
        cls, name: str, spec: GroupSpec, on_line: OnLine, warn: Callable[[str], None]
    ) -> OwnedResource:
        check_name(name)
        host.check_installed()
        spec, ignored = host.without_cluster_fields(spec)
        gpus = host.gpus_for(spec)
        if ignored:
            warn(f"These fields mean nothing on this host, and are ignored: {', '.join(ignored)}")
        metadata = Metadata(name=name, namespace="local", uid=str(uuid.uuid4()), generation=1)
        folder = Folder.create(CollectiveGroup(metadata=metadata, spec=spec))
        try:
            process = subprocess.Popen(
                [sys.executable, "-c", _RUN_OPERATOR, str(folder.path), str(os.getpid()), *gpus],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # It must outlive a signal to this process's group.
            )
        except BaseException:
            folder.remove()
            raise
        folder.pid.write_text(str(process.pid))
        return cls(folder, process, on_line, spec.timeouts.teardown_seconds)

    def __init__(
        self, folder: Folder, process: subprocess.Popen[bytes], on_line: OnLine, teardown: float
    ) -> None:
        super().__init__(folder)
        self._process, self._teardown_seconds = process, teardown
        self._owner = os.getpid()
        self._logs = LogFollower(folder.logs, on_line)
        atexit.register(self.end)

    def wait(
        self,
        condition: str,
        timeout: float,
        on_look: Callable[[CollectiveGroup], None] = lambda group: None,
    ) -> CollectiveGroup:
        def look(group: CollectiveGroup) -> None:
            self._logs.catch_up()  # A job's last lines come before the news of its end.
            on_look(group)
            ready = group.status.condition("Ready")
            if ready and ready.reason in _HOST_FAULTS and group.status.phase != "Recovering":
                raise GroupUnavailable(f"group {self.name} cannot start: {ready.message}")

        return super().wait(condition, timeout, look)

    def wait_until_deleted(self, on_look: Callable[[CollectiveGroup], None]) -> None:
        """Raises if the group fails first, or its process ends unasked."""
        for _ in ticks(math.inf):
            try:
                group = self.read()
            except GroupUnavailable:
                if self._process.wait():
                    raise
                return
            if group.metadata.deletion_timestamp:
                return
            on_look(group)
            if readiness.is_over(group):
                raise GroupUnavailable(readiness.hopeless(group))

    def delete(self, timeout: float | None) -> None:
        super().delete(timeout)
        if timeout is not None:
            atexit.unregister(self.end)
            self._process.wait()
            self._logs.close()

    def end(self) -> None:
        """Delete the group and wait, unless this is a forked copy of its owner."""
        if os.getpid() == self._owner:
            self.delete(self._teardown_seconds + _DYING_SECONDS)


class LocalGroup(Group):
    """A client that owns its group: leaving a `with` block deletes the group."""

    def __init__(
        self,
        coordinator: Coordinator,
        epochs: Mapping[str, int | None],
        output: Output | None,
        resource: OwnedResource,
    ) -> None:
        super().__init__(coordinator, epochs, output)
        self._resource = resource
        #: With this as KUBECOLLECTIVE_LOCAL, the plugin and `connect` find the group.
        self.folder = resource.folder.path

    def __enter__(self) -> LocalGroup:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        self._resource.end()
