"""The copy, in a pod, of the folder that `kubectl collective run` was started in.

The copy stays between runs, so that what a command wrote, such as a checkpoint, is there for the
next. Only files that an earlier run sent, and that nothing has rewritten since, are ever removed.
"""

from __future__ import annotations

import json
import os
import shutil
import stat
import zlib
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from kubecollective_worker.contracts.builtin_calls import File


def synchronize(folder: Path, files: Mapping[str, File]) -> None:
    """Write `files` into `folder`, and remove those that only an earlier run sent."""
    for name in files:
        path = PurePosixPath(name)
        if not path.parts or path.is_absolute() or ".." in path.parts:
            raise ValueError(f"{name!r} is not a path inside the folder")
    folder.mkdir(parents=True, exist_ok=True)
    manifest = folder.with_suffix(".json")
    before = set(json.loads(manifest.read_text())) if manifest.exists() else set()
    for name in before - files.keys():
        linked = any((folder / parent).is_symlink() for parent in PurePosixPath(name).parents)
        if not (linked or _is_rewritten(folder / name, manifest)):
            _remove(folder / name)
            _prune(folder, PurePosixPath(name).parent)
    draft = manifest.with_suffix(".new")
    draft.write_text(json.dumps(sorted(files)))
    draft.replace(manifest)
    try:
        for name, file in files.items():
            _make_parents(folder, PurePosixPath(name))
            _write(folder / name, file)
    finally:
        manifest.touch()


def _is_rewritten(path: Path, manifest: Path) -> bool:
    """The manifest's time is when the last of its files was written."""
    return path.is_file() and path.lstat().st_mtime_ns > manifest.stat().st_mtime_ns


def _make_parents(folder: Path, name: PurePosixPath) -> None:
    for parent in reversed(name.parents[:-1]):
        path = folder / parent
        if path.is_symlink() or not path.is_dir():
            _remove(path)
            path.mkdir()


def _write(path: Path, file: File) -> None:
    data = zlib.decompress(file.data)
    if stat.S_ISLNK(file.mode):
        _remove(path)
        path.symlink_to(os.fsdecode(data))
        return
    if path.is_symlink() or not path.is_file() or path.read_bytes() != data:
        _remove(path)
        path.write_bytes(data)
    path.chmod(stat.S_IMODE(file.mode) | stat.S_IRUSR | stat.S_IWUSR)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()
    if path.suffix == ".py":
        # Python trusts bytecode whose source has the same size and the same time to the second.
        for cached in (path.parent / "__pycache__").glob("*.pyc"):
            if cached.name.startswith(f"{path.stem}."):
                cached.unlink()


def _prune(folder: Path, name: PurePosixPath) -> None:
    """Remove the folder `name` and its parents, as far as they are empty.

    An emptied folder would still be importable, as a namespace package.
    """
    for parent in (name, *name.parents)[:-1]:
        path = folder / parent
        if not path.is_dir() or any(entry.name != "__pycache__" for entry in path.iterdir()):
            return
        shutil.rmtree(path)
