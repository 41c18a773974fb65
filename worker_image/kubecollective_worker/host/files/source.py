"""Lists and reads what is to be copied."""

from __future__ import annotations

import contextlib
import hashlib
import os
import socket
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from kubecollective_worker.contracts.tunnels import CHUNK_BYTES, Refused

FILE, FOLDER, LINK, SPECIAL = "file", "folder", "link", "special"


class Entry(NamedTuple):
    #: Its path within the source, with slashes. The source itself is "".
    name: str
    kind: str
    size: int = 0
    #: Where a symbolic link points.
    link: str = ""


def walk(root: Path) -> Iterator[Entry]:
    """Yield the root, and each folder before what it holds. Only the root's link is followed."""
    with failing_to("read", root):
        status = root.stat()
    if stat.S_ISREG(status.st_mode):
        yield Entry("", FILE, status.st_size)
        return
    if not stat.S_ISDIR(status.st_mode):
        raise Refused(f"{root} is neither a file nor a folder")
    folders = [""]
    while folders:
        yield Entry(folder := folders.pop(), FOLDER)
        with failing_to("read", root / folder):
            entries = _list(root, folder)
        yield from (entry for entry in entries if entry.kind != FOLDER)
        folders += (entry.name for entry in reversed(entries) if entry.kind == FOLDER)


def _list(root: Path, folder: str) -> list[Entry]:
    entries = []
    # A running job may remove a file or a folder at any moment.
    with contextlib.suppress(FileNotFoundError), os.scandir(root / folder) as found:
        for each in found:
            with contextlib.suppress(FileNotFoundError):
                entries.append(_entry(f"{folder}/{each.name}" if folder else each.name, each))
    return sorted(entries)


def _entry(name: str, found: os.DirEntry[str]) -> Entry:
    if found.is_symlink():
        return Entry(name, LINK, link=os.readlink(found))
    if found.is_file():
        return Entry(name, FILE, found.stat().st_size)
    return Entry(name, FOLDER if found.is_dir() else SPECIAL)


def open_file(path: Path) -> BinaryIO | None:
    """Open a file that was listed. None if it has been removed since."""
    with failing_to("read", path), contextlib.suppress(FileNotFoundError):
        return path.open("rb", buffering=0)
    return None


def digest(path: Path) -> str:
    """A file's SHA-256, or "" if it has been removed."""
    if not (file := open_file(path)):
        return ""
    found = hashlib.sha256()
    with file, failing_to("read", path):
        while chunk := file.read(CHUNK_BYTES):
            found.update(chunk)
    return found.hexdigest()


def identity(path: Path) -> str:
    """Equal for two processes that mean the very same file, as the pods of a local group do."""
    try:
        status = path.stat()
    except OSError:
        return ""
    return f"{socket.gethostname()}:{status.st_dev}:{status.st_ino}:{path.resolve()}"


@contextlib.contextmanager
def failing_to(verb: str, path: Path) -> Iterator[None]:
    """Tell a file's errors from the connection's, which are OSErrors too."""
    try:
        yield
    except OSError as error:
        raise Refused(f"cannot {verb} {path}: {error.strerror or error}") from error
