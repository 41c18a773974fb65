"""The packages that the image has, and stand-ins that show them to an installer.

An installer that fills a new folder knows nothing of the image, and would fetch a second torch. So
the folder starts with a stand-in for each of the image's packages: its metadata, and no files. The
installer leaves those that fit, and replaces the others without touching the image.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import shutil
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from kubecollective_worker.contracts.packages import name_of

#: The ranks are Ray actors that have imported torch, and all pods of a group must agree on both.
PROTECTED = ("ray", "torch")
_MARK = "STAND_IN"


class Image:
    def __init__(self) -> None:
        self._metadata: dict[str, importlib.metadata.PackageMetadata] = {}
        #: By name. Of two with one name, the first on the path counts, as for an import.
        self.versions: dict[str, Version] = {}
        for distribution in importlib.metadata.distributions():
            # An installer, too, passes over a package whose metadata it cannot read.
            with contextlib.suppress(KeyError, TypeError, ValueError, OSError):
                metadata = distribution.metadata
                name, version = name_of(metadata["Name"]), Version(metadata["Version"])
                if name not in self.versions:
                    self._metadata[name], self.versions[name] = metadata, version

    def protected_pins(self) -> list[str]:
        return [f"{name}=={self.versions[name]}" for name in PROTECTED if name in self.versions]

    def write_stand_ins(self, folder: Path) -> None:
        for name, version in self.versions.items():
            extras = self._metadata[name].get_all("Provides-Extra", [])
            lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
            lines += [f"Provides-Extra: {extra}" for extra in extras]
            lines += [f"Requires-Dist: {each}" for each in self._dependencies(name)]
            own = folder / f"{name.replace('-', '_')}-{version}.dist-info"
            own.mkdir()
            record = "".join(f"{own.name}/{file},,\n" for file in ("METADATA", "RECORD", _MARK))
            (own / "METADATA").write_text("\n".join(lines) + "\n", encoding="utf-8")
            (own / "RECORD").write_text(record)
            (own / _MARK).touch()

    def _dependencies(self, name: str) -> Iterator[Requirement]:
        """All but those that the image has chosen to go without, as with `--no-deps`."""
        for text in self._metadata[name].get_all("Requires-Dist", []):
            with contextlib.suppress(KeyError, ValueError):
                needed = Requirement(text)
                applies = not needed.marker or needed.marker.evaluate({"extra": ""})
                if version := self.versions.get(name_of(needed.name)):
                    needed.url = None
                if not applies or (version and needed.specifier.contains(version, True)):
                    yield needed


def remove_stand_ins(folder: Path) -> None:
    for mark in list(folder.glob(f"*.dist-info/{_MARK}")):
        shutil.rmtree(mark.parent)
