"""The temporary folder of a local group, which takes the place of the API server.

It holds all of the group's files, and is removed when the group ends.
"""

from __future__ import annotations

import os
import secrets
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from kubecollective.api import CollectiveGroup

#: The environment variable through which other processes find a local group's folder.
FOLDER_VARIABLE = "KUBECOLLECTIVE_LOCAL"
#: Ray's Unix sockets are deep inside the folder, and a socket's path is limited to 107 bytes.
_MAX_PARENT_BYTES = 16


@dataclass(frozen=True)
class GroupFolder:
    """The paths of the files in a local group's folder."""

    path: Path

    @classmethod
    def create(cls, group: CollectiveGroup) -> GroupFolder:
        """Create the folder of a new group. Only the current user can read it."""
        parent = tempfile.gettempdir()
        fits = len(os.fsencode(parent)) <= _MAX_PARENT_BYTES
        folder = cls(Path(tempfile.mkdtemp(prefix="kc-", dir=parent if fits else "/tmp")))
        folder.token.write_text(secrets.token_hex(32))
        folder.logs.mkdir()
        folder.store(group)
        return folder

    @property
    def document(self) -> Path:
        """The CollectiveGroup with its status, as the JSON that an API server would return."""
        return self.path / "group.json"

    @property
    def token(self) -> Path:
        return self.path / "token"

    @property
    def pid(self) -> Path:
        """Holds the process id of the group's operator."""
        return self.path / "pid"

    @property
    def deletion(self) -> Path:
        """A client creates this file to delete the group."""
        return self.path / "delete"

    @property
    def wake(self) -> Path:
        """A client writes the value of the wake annotation here."""
        return self.path / "wake"

    @property
    def runtime(self) -> Path:
        """The folder that stands in for the image, and for the runtime that each pod is given."""
        return self.path / "runtime"

    @property
    def logs(self) -> Path:
        """Holds the output of each container, as `ROLE.POD.CONTAINER`."""
        return self.path / "logs"

    def store(self, group: CollectiveGroup) -> None:
        """Write `document` atomically, so that a reader never sees a partial file."""
        temporary = self.document.with_suffix(".new")
        temporary.write_text(group.model_dump_json(by_alias=True, exclude_none=True), "utf-8")
        temporary.replace(self.document)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
