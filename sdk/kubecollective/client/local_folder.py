"""The folder of a local group. It holds all the group's files, and goes when the group does."""

from __future__ import annotations

import os
import secrets
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from kubecollective.api import CollectiveGroup

#: Names the folder of a local group, so that other processes can reach the group.
VARIABLE = "KUBECOLLECTIVE_LOCAL"
#: Ray's sockets lie deep in the folder, and the path of a socket holds only 107 bytes.
_LONGEST_PARENT = 16


@dataclass(frozen=True)
class Folder:
    path: Path

    @classmethod
    def create(cls, group: CollectiveGroup) -> Folder:
        """Only its owner can enter it."""
        parent = tempfile.gettempdir()
        fits = len(os.fsencode(parent)) <= _LONGEST_PARENT
        folder = cls(Path(tempfile.mkdtemp(prefix="kc-", dir=parent if fits else "/tmp")))
        folder.token.write_text(secrets.token_hex(32))
        folder.logs.mkdir()
        folder.store(group)
        return folder

    @property
    def document(self) -> Path:
        """The object with its status, as an API server would have it."""
        return self.path / "group.json"

    @property
    def token(self) -> Path:
        return self.path / "token"

    @property
    def pid(self) -> Path:
        """Holds the id of the process that keeps the group."""
        return self.path / "pid"

    @property
    def deletion(self) -> Path:
        """A client makes this to have the group torn down."""
        return self.path / "delete"

    @property
    def wake(self) -> Path:
        """A client writes the value of the wake annotation here."""
        return self.path / "wake"

    @property
    def runtime(self) -> Path:
        """Stands for the image and for the runtime that is copied into each pod."""
        return self.path / "runtime"

    @property
    def logs(self) -> Path:
        """Holds the output of each container, as `ROLE.POD.CONTAINER`."""
        return self.path / "logs"

    def store(self, group: CollectiveGroup) -> None:
        """A reader sees the old object or the new one, and never half of one."""
        draft = self.document.with_suffix(".new")
        draft.write_text(group.model_dump_json(by_alias=True, exclude_none=True), "utf-8")
        draft.replace(self.document)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
