"""Finds the caller's own modules that a call needs, and zips them to be sent to the ranks.

A module is the caller's own if it is plain source outside the standard library and installed
packages.
The search starts from the modules that a pickle refers to, and follows import statements, also
those inside functions. A package is sent whole, so that it can import its parts in any way. When
nothing has changed, a call costs one `stat` for each file found so far.
"""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import hashlib
import importlib.metadata
import importlib.util
import io
import os
import site
import sys
import sysconfig
import threading
import time
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import CodeType

from kubecollective.errors import CallRefused
from kubecollective_worker.contracts.limits import MAX_CODE_BYTES, describe_size

#: The ranks use their own copies of these, in the versions that match their coordinator.
_NEVER_SENT = frozenset({"__main__", "kubecollective", "kubecollective_worker", "ray", "torch"})
#: A file can change twice with the same mtime, so one modified this recently is always read again.
_MTIME_RESOLUTION_NANOSECONDS = 50_000_000

_FileVersion = tuple[int, int, int] | None


class OwnCode:
    """A cache of the zips of the caller's own modules, rebuilt when a file changes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        #: The modules to search from. It only grows, so successive calls keep the same modules on
        #: the ranks.
        self._roots: set[str] = set()
        self._versions: dict[str, _FileVersion] = {}
        self._zips: dict[str, bytes] = {}

    def zips(self, modules: Iterable[str]) -> dict[str, bytes]:
        """Return a zip for each top-level module that these or earlier modules need, by digest."""
        with self._lock:
            new = {name for name in set(modules) - self._roots if _locate(name)}
            if new or any(
                _file_version(path) != version for path, version in self._versions.items()
            ):
                search = _ImportSearch(self._roots | new)
                self._zips = dict(map(_zip, search.sources.values()))
                self._versions = search.versions
                self._roots |= new
            return self._zips


class _ImportSearch:
    """Collects the source files of the caller's own modules that `roots` import, transitively."""

    def __init__(self, roots: Iterable[str]) -> None:
        #: By top-level name, then by path in the zip.
        self.sources: dict[str, dict[str, bytes]] = {}
        self.versions: dict[str, _FileVersion] = {}
        self._size = 0
        self._pending = list(roots)
        seen: set[str] = set()
        added: set[str] = set()
        while self._pending:
            name = self._pending.pop()
            if name not in seen and (found := _locate(name)) and found[0] not in added:
                added.add(found[0])
                self._add_module(*found)
            seen.add(name)

    def _add_module(self, name: str, location: Path) -> None:
        stem = name.replace(".", "/")
        self._record_version(location)
        if not location.is_dir():
            self._add_file(f"{stem}.py", location)
            return
        files = list(self._walk(location))
        # Sending only the source of a compiled package would shadow the complete one in the image.
        if not any(file.suffix in (".so", ".pyd") for file in files):
            for file in files:
                if file.suffix == ".py":
                    self._record_version(file)
                    self._add_file(f"{stem}/{file.relative_to(location).as_posix()}", file)

    def _walk(self, package: Path) -> Iterator[Path]:
        visited = set()
        for folder, children, files in os.walk(package, followlinks=True):
            real = os.path.realpath(folder)
            importable = [c for c in children if c.isidentifier() and c != "__pycache__"]
            children[:] = [] if real in visited or "pyvenv.cfg" in files else importable
            visited.add(real)
            self._record_version(Path(folder))
            yield from (Path(folder, file) for file in files)

    def _record_version(self, path: Path) -> None:
        version = _file_version(str(path))
        recent = version and abs(time.time_ns() - version[0]) < _MTIME_RESOLUTION_NANOSECONDS
        self.versions[str(path)] = None if recent else version

    def _add_file(self, entry: str, file: Path) -> None:
        if not file.is_file():
            return
        self._size += file.stat().st_size
        if self._size > MAX_CODE_BYTES:
            raise CallRefused(
                f"with {file}, your own modules pass the limit of {describe_size(MAX_CODE_BYTES)}. "
                "Install large packages in the group's image, and in site-packages here"
            )
        source = file.read_bytes()
        top = entry.partition("/")[0].removesuffix(".py")
        self.sources.setdefault(top, {})[entry] = source
        self._pending += imports_in_source(source, entry.rpartition("/")[0].replace("/", "."))


def _file_version(path: str) -> _FileVersion:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return max(status.st_mtime_ns, status.st_ctime_ns), status.st_size, status.st_ino


def _locate(name: str) -> tuple[str, Path] | None:
    """Return the name and path of the caller's own module or package that contains `name`.

    For a package, that is the outermost one with an `__init__.py`. A folder without one may hold
    anything, so only the children that are named count. This imports nothing.
    """
    top, *rest = name.split(".")
    if not top or top in _NEVER_SENT or top in sys.stdlib_module_names:
        return None
    origin, folders = _origin(top)
    if origin:
        return _if_own_source(top, origin)
    for part in rest:
        top = f"{top}.{part}"
        paths = [os.path.join(folder, part) for folder in folders]
        for file in (end for p in paths for end in (os.path.join(p, "__init__.py"), f"{p}.py")):
            if os.path.isfile(file):
                return _if_own_source(top, file)
        folders = paths
    return None


def _origin(top: str) -> tuple[str | None, Sequence[str]]:
    """Return a top-level module's file, or the folders of a namespace package."""
    if module := sys.modules.get(top):
        attributes = getattr(module, "__dict__", {})
        return attributes.get("__file__"), list(attributes.get("__path__", ()))
    with contextlib.suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(top):
            return spec.origin, list(spec.submodule_search_locations or ())
    return None, ()


@functools.lru_cache(maxsize=4096)
def _if_own_source(name: str, origin: str) -> tuple[str, Path] | None:
    file = Path(origin).absolute()
    installed = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    if installed or file.suffix != ".py" or any(map(file.is_relative_to, _library_folders())):
        return None
    location = file.parent if file.name == "__init__.py" else file
    return None if _was_installed(file, location.parents[name.count(".")]) else (name, location)


def _was_installed(file: Path, folder: Path) -> bool:
    """Whether an installer put it in this folder of the path, as `pip install --target` does."""
    entry = file.relative_to(folder).as_posix()
    records = (
        each.read_text("RECORD") for each in importlib.metadata.distributions(path=[str(folder)])
    )
    return any(f"\n{entry}," in f"\n{record}" for record in records)


@functools.cache
def _library_folders() -> list[str]:
    paths = sysconfig.get_paths()
    return [paths["stdlib"], paths["purelib"], paths["platlib"], site.getusersitepackages()]


def _zip(files: dict[str, bytes]) -> tuple[str, bytes]:
    digest = hashlib.sha256()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for entry, source in sorted(files.items()):
            digest.update(os.fsencode(f"{entry}\0{len(source)}\0") + source)
            archive.writestr(zipfile.ZipInfo(entry), source, zipfile.ZIP_DEFLATED, 1)
    return digest.hexdigest()[:32], buffer.getvalue()


def _names_imported_by(
    module: str, level: int, members: Iterable[str], package: str | None
) -> list[str]:
    """Return the modules that one import statement may load."""
    try:
        base = importlib.util.resolve_name("." * level + module, package)
    except ImportError:
        return []
    return [base, *(f"{base}.{member}" for member in members)]


@functools.lru_cache(maxsize=8192)
def imports_in_source(source: bytes | str, package: str) -> tuple[str, ...]:
    """Return the modules that a file or a cell may import, also inside its functions."""
    try:
        nodes: list[ast.AST] = [ast.parse(source)]
    except (SyntaxError, ValueError):
        return ()  # If the ranks import this file, they report the error with its line.
    names: list[str] = []
    while nodes:
        node = nodes.pop()
        if isinstance(node, ast.Import):
            names += (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names += _names_imported_by(
                node.module or "", node.level, (a.name for a in node.names), package
            )
        else:
            nodes += (c for c in ast.iter_child_nodes(node) if not isinstance(c, ast.expr))
    return tuple(names)


@functools.lru_cache(maxsize=1024)
def imports_in_bytecode(code: CodeType, package: str | None) -> tuple[str, ...]:
    """Return the modules that a function imports when it runs.

    This reads bytecode, because a function from a notebook has no source file.
    """
    names: list[str] = []
    instructions = [
        instruction
        for instruction in dis.get_instructions(code)
        if instruction.opname != "EXTENDED_ARG"
    ]
    for level, members, instruction in zip(
        instructions, instructions[1:], instructions[2:], strict=False
    ):
        if instruction.opname == "IMPORT_NAME":
            names += _names_imported_by(
                instruction.argval, level.argval, members.argval or (), package
            )
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += imports_in_bytecode(constant, package)
    return tuple(names)
