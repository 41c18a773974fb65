"""Finds what has changed since a waiting process made its imports. Each answer is a clause."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Collection, Iterable, Mapping

from kubecollective_worker.host import package_folders
from kubecollective_worker.rank.preload import own_code, record


def of_variables(changed: Collection[str], read: set[str]) -> str:
    if package_folders.VARIABLE in changed:
        return "the packages have changed"
    names = sorted(read.intersection(changed))
    return f"{names[0]} has changed, and an import has read it" if names else ""


def of_own_code(edits: Mapping[str, tuple[bytes | None, bytes]]) -> str:
    """For each edited file, what it was, if that is known, and what it is."""
    for file, (before, after) in edits.items():
        if before is None or not own_code.imports_alike(before, after):
            return f"the imports or the variables in {file} may have changed"
    return ""


def of_libraries(files: Iterable[str], since: float) -> str:
    """`files` are those of the preloaded modules."""
    folders = filter(record.holds_libraries, filter(os.path.isdir, sys.path))
    packages = os.environ.get(package_folders.VARIABLE)
    for path in (*files, *folders):
        try:
            # An installer may keep a file's mtime, but cannot set its ctime. None writes to the
            # group's packages again, but uv changes their ctime when it links them elsewhere too.
            stat = os.stat(path)
            changed = stat.st_mtime if packages and path.startswith(packages) else stat.st_ctime
            if changed >= since:
                return f"{path} has changed"
        except NotADirectoryError:  # It is in a zip file.
            continue
        except OSError:
            return f"{path} is gone"
    return ""


def of_path(found: Mapping[str, str]) -> str:
    """`found` has the file of each top-level module that was looked for. A new one may hide it."""
    importlib.invalidate_caches()
    path = [_script_folder(), *sys.path]
    names: set[str] = set()
    for folder in path:
        if not record.holds_libraries(folder):
            with contextlib.suppress(OSError):
                names.update(entry.partition(".")[0] for entry in os.listdir(folder))
    for name in sorted(names & found.keys()):
        if (file := record.locate(name, path)) != found[name]:
            return f"the module {name} is now {file or 'gone'}"
    return ""


def _script_folder() -> str:
    """What Python will put first on the path."""
    script = sys.argv[0]
    return os.getcwd() if script in ("-c", "-m") else os.path.dirname(os.path.realpath(script))
