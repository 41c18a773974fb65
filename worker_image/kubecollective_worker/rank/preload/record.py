"""Notes each module that a script looks for, in order, with what its import may depend on."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
import zlib
from collections.abc import Iterable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import NamedTuple

from kubecollective_worker.rank.preload.folder import Folder

STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_RUNTIME = ("kubecollective", "kubecollective_worker")


class Import(NamedTuple):
    name: str
    #: False if it was only looked for, as to see whether it is installed.
    imported: bool
    #: Where the path leads to it. Known for a top-level module, and for the user's own.
    file: str
    #: Of the user's own file. None for any other.
    checksum: int | None
    #: The `changed_variables` at that moment.
    variables: Mapping[str, int]


def source(file: str) -> bytes:
    try:
        return Path(file).read_bytes()
    except OSError:
        return b""


def variables() -> dict[bytes, bytes]:
    """The environment itself. Going through `os.environ` at each import would take too long."""
    return vars(os.environ)["_data"]  # type: ignore[no-any-return]


def changed_variables(given: Mapping[bytes, bytes]) -> dict[str, int]:
    """A checksum of each variable that is no longer as it was given. Values may be secrets."""
    now = variables()
    return {
        os.fsdecode(name): zlib.crc32(now[name], 1) if name in now else 0
        for name, _ in (() if now == given else now.items() ^ given.items())
    }


def locate(name: str, path: Sequence[str] | None = None) -> str:
    """The file of a module. A namespace package has none."""
    spec = _spec(name, path)
    return (spec and spec.origin) or ""


def _spec(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """An editable install may be on no path, and have an import hook of its own."""
    hooks = [hook for hook in sys.meta_path if "editable" in getattr(hook, "__module__", "")]
    hooks.insert(0, PathFinder)
    return next(filter(None, (each.find_spec(name, path) for each in hooks)), None)


@functools.cache
def holds_libraries(folder: str) -> bool:
    """Whether a folder on the path is Python's, or one into which packages are installed."""
    if (folder + os.sep).startswith(STANDARD_LIBRARY) or folder.endswith("-packages"):
        return True
    return next(Path(folder).glob("*.dist-info"), None) is not None


def is_importing() -> bool:
    """In a hook's `find_spec`: whether the module is to be imported, and not only looked for."""
    caller = sys._getframe(2).f_back
    return bool(caller and caller.f_code.co_name == "_find_and_load_unlocked")


def parse(lines: Iterable[bytes]) -> list[Import]:
    return [Import(*json.loads(line)) for line in lines]


class Recorder:
    """An import hook that finds nothing. An error of its own only ends the record."""

    def __init__(
        self, folder: Folder, given: Mapping[bytes, bytes], known: Iterable[Import]
    ) -> None:
        self._folder, self._given, self._pid = folder, given, os.getpid()
        self._seen = {(each.name, each.imported) for each in known}
        #: By top-level name, whether it is a library.
        self._libraries = dict.fromkeys(_RUNTIME, True)

    def install(self) -> None:
        """Call it just before the script runs."""
        sys.meta_path.insert(0, self)
        with contextlib.suppress(OSError):
            self._folder.arguments.write_text(json.dumps(sys.orig_argv))

    def find_spec(self, name: str, path: Sequence[str] | None, _: object = None) -> None:
        imported = is_importing()
        if (name, imported) in self._seen or os.getpid() != self._pid:
            return
        self._seen.add((name, imported))
        is_library = self._is_library(name.partition(".")[0])
        file = "" if is_library and path is not None else locate(name, path)
        self.note(name, imported, file, is_own=bool(file) and not is_library)

    def note(self, name: str, imported: bool, file: str, is_own: bool) -> None:
        checksum = zlib.crc32(source(file)) if is_own else None
        line = json.dumps(Import(name, imported, file, checksum, changed_variables(self._given)))
        try:
            # It is opened each time, because the script may close or count its descriptors.
            with self._folder.imports.open("a") as record:
                record.write(line + "\n")
        except OSError:
            self._pid = 0

    def _is_library(self, name: str) -> bool:
        if name not in self._libraries:
            spec = _spec(name, None)
            places = spec and (spec.submodule_search_locations or [spec.origin or ""])
            self._libraries[name] = name in sys.builtin_module_names or bool(
                places and all(holds_libraries(os.path.dirname(each)) for each in places)
            )
        return self._libraries[name]


def begin(folder: Folder) -> None:
    """Start a new record, in a process that has started cold."""
    with contextlib.suppress(OSError):
        folder.limit.unlink(missing_ok=True)
        folder.imports.write_text("")
        recorder = Recorder(folder, dict(variables()), ())
        if os.path.isfile(script := sys.argv[0]):
            recorder.note("__main__", False, os.path.abspath(script), is_own=True)
        recorder.install()
