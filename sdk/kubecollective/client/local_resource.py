"""The CollectiveGroup of a local group, read from and written to the group's folder."""

from __future__ import annotations

import contextlib
import json
import os
from functools import partial
from pathlib import Path
from typing import Any

from kubecollective.api import CoordinatorStatus
from kubecollective.client.group_resource import GroupResource, poll_ticks
from kubecollective.client.local_folder import FOLDER_VARIABLE, GroupFolder
from kubecollective.client.locator import Endpoint, Location
from kubecollective.client.stream import dial
from kubecollective.errors import GroupUnavailable
from kubecollective_worker.host import procfs


class LocalResource(GroupResource):
    def __init__(self, folder: GroupFolder) -> None:
        self.folder = folder
        self._pid = int(folder.pid.read_text())
        self._token = folder.token.read_text()
        metadata = json.loads(folder.document.read_bytes())["metadata"]
        self.name, self.namespace = metadata["name"], metadata["namespace"]

    @classmethod
    def from_environment(cls, name: str | None) -> LocalResource | None:
        """Return the group whose folder is in KUBECOLLECTIVE_LOCAL.

        Returns None if the variable is unset, or if that group is not called `name`.
        """
        if not (path := os.environ.get(FOLDER_VARIABLE)):
            return None
        try:
            found = cls(GroupFolder(Path(path)))
        except (FileNotFoundError, NotADirectoryError):
            # Do not fall back to a group of the same name on a cluster.
            raise GroupUnavailable(
                f"no local group runs in {path}: unset {FOLDER_VARIABLE}"
            ) from None
        return found if name in (None, found.name) else None

    def document(self) -> Any:
        with contextlib.suppress(FileNotFoundError):
            if not procfs.gone(self._pid):
                return json.loads(self.folder.document.read_bytes())
        raise GroupUnavailable(f"the local group {self.name} has ended")

    def delete(self, timeout: float | None) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.folder.deletion.touch()
        if timeout is None:
            return
        if not any(procfs.gone(self._pid) for _ in poll_ticks(timeout)):
            raise TimeoutError(f"group {self.name} is still being deleted after {timeout:g} s")
        self.folder.remove()  # It is still there only if the group's operator was killed.

    def _annotate_wake(self, since: str) -> None:
        self.folder.wake.write_text(since)

    def _location(self, coordinator: CoordinatorStatus, uid: str, waiting_for: str) -> Location:
        return Location(Endpoint(partial(dial, coordinator.address), self._token, uid), waiting_for)
