"""A local group as a client sees it, through its folder."""

from __future__ import annotations

import contextlib
import json
import os
from functools import partial
from pathlib import Path
from typing import Any

from kubecollective.api import CoordinatorStatus
from kubecollective.client.local_folder import VARIABLE, Folder
from kubecollective.client.locator import Endpoint, Sighting
from kubecollective.client.stored import StoredGroup, ticks
from kubecollective.client.stream import dial
from kubecollective.errors import GroupUnavailable
from kubecollective_worker.host import procfs


class LocalResource(StoredGroup):
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._pid = int(folder.pid.read_text())
        self._token = folder.token.read_text()
        metadata = json.loads(folder.document.read_bytes())["metadata"]
        self.name, self.namespace = metadata["name"], metadata["namespace"]

    @classmethod
    def from_environment(cls, name: str | None) -> LocalResource | None:
        """The group that KUBECOLLECTIVE_LOCAL points at, unless `name` is another group's."""
        if not (path := os.environ.get(VARIABLE)):
            return None
        try:
            found = cls(Folder(Path(path)))
        except (FileNotFoundError, NotADirectoryError):
            # A group of the same name on a cluster must not be taken for it.
            raise GroupUnavailable(f"no local group runs in {path}: unset {VARIABLE}") from None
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
        if not any(procfs.gone(self._pid) for _ in ticks(timeout)):
            raise TimeoutError(f"group {self.name} is still being deleted after {timeout:g} s")
        self.folder.remove()  # It is still there only if the group's process was killed.

    def _annotate_wake(self, since: str) -> None:
        self.folder.wake.write_text(since)

    def _sighting(self, coordinator: CoordinatorStatus, uid: str, waiting: str) -> Sighting:
        return Sighting(Endpoint(partial(dial, coordinator.address), self._token, uid), waiting)
