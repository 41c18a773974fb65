"""Writes what arrives into one folder: never outside it, and each file whole or not at all."""

from __future__ import annotations

import contextlib
import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath

from kubecollective_worker.contracts.tunnels import Refused
from kubecollective_worker.host.files.source import failing_to

_OWN_DESCRIPTORS = "/proc/self/fd"


def place(base: Path, to: str, source_name: str, is_folder: bool) -> Path:
    """The path of the copy, given what the user wrote. Links in that much are followed."""
    path = base / os.path.expanduser(to)
    keeps_name = PurePath(to) == PurePath()
    into_folder = not is_folder and (to.endswith("/") or os.path.isdir(path))
    real = Path(os.path.realpath(path))
    return real / source_name if keeps_name or into_folder else real


def own_name(source: str) -> str:
    """The name that a copy keeps. It is "" for a source such as `.`, which has none."""
    name = PurePath(source).name
    return "" if name in ("..", "~") else name


def stays_inside(name: str, link: str) -> bool:
    """Whether a link with this name, within a folder, points to a place in that folder.

    A `..` after a name is not accepted, since that name could be a link itself.
    """
    parts = PurePath(link).parts
    ups = parts.count("..")
    return not PurePath(link).anchor and ups <= name.count("/") and ".." not in parts[ups:]


class Target:
    """The copy at `path`, and what it holds if it is a folder. Its own name is ""."""

    def __init__(self, path: Path) -> None:
        self._path = path
        #: The names that are known to be real folders.
        self._folders: set[str] = set()
        with failing_to("create", path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)

    def folder(self, name: str) -> None:
        path = self._checked(name)
        with failing_to("create", path):
            if path.is_symlink():
                raise Refused(f"{path} is a link, which is not followed: copy to where it points")
            if os.path.lexists(path) and not path.is_dir():
                raise Refused(f"{path} is a file, so a folder cannot be copied there")
            path.mkdir(exist_ok=True)
        self._folders.add(name)

    def link(self, name: str, link: str) -> None:
        path = self._replaceable(name)
        if not (name and stays_inside(name, link)):
            raise Refused(f"the link {name!r} points outside the folder")
        with _draft(path) as draft, failing_to("write", path):
            draft.symlink_to(link)

    def file(self, name: str, mode: int, mtime_ns: int, chunks: Iterable[bytes]) -> None:
        path = self._replaceable(name)
        with _draft(path) as draft:
            with failing_to("write", path):
                descriptor, has_name = _create(draft, mode & 0o777 | stat.S_IRUSR | stat.S_IWUSR)
            try:
                for chunk in chunks:
                    with failing_to("write", path):
                        while chunk:
                            chunk = chunk[os.write(descriptor, chunk) :]
                if not has_name:
                    with failing_to("write", path):
                        # Only with a `src_dir_fd` does Python before 3.13 follow the link.
                        os.link(f"{_OWN_DESCRIPTORS}/{descriptor}", draft, src_dir_fd=descriptor)
            finally:
                with failing_to("write", path):  # NFS reports a full disk only now.
                    os.close(descriptor)
            with contextlib.suppress(OSError):  # A mounted bucket may keep no times.
                os.utime(draft, ns=(mtime_ns, mtime_ns))

    def has_changed_since(self, name: str, mtime_ns: int) -> bool:
        try:
            return self._replaceable(name).lstat().st_mtime_ns > mtime_ns
        except FileNotFoundError:
            return False

    def _checked(self, name: str) -> Path:
        """The path of a name whose parent `folder` has made. So no link or `..` leads to it."""
        parent, slash, last = name.rpartition("/")
        is_plain = last not in ("", "..") and PurePath(last).name == last and "\0" not in last
        if name and not (is_plain and parent in self._folders and (parent or not slash)):
            raise Refused(f"{name!r} is not a path inside the folder")
        return self._path / name

    def _replaceable(self, name: str) -> Path:
        path = self._checked(name)
        with failing_to("write", path), contextlib.suppress(FileNotFoundError):
            mode = path.lstat().st_mode
            if not (stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
                kind = "a folder" if stat.S_ISDIR(mode) else "a device, a pipe or a socket"
                raise Refused(f"{path} is {kind}, so a file cannot be copied there")
        return path


@contextlib.contextmanager
def _draft(path: Path) -> Iterator[Path]:
    """A name beside `path`, which takes its place if the block succeeds."""
    draft = path.with_name(f".kubecollective-{secrets.token_hex(8)}")
    try:
        yield draft
        with failing_to("write", path):
            draft.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def _create(draft: Path, mode: int) -> tuple[int, bool]:
    """Open a file for writing, and say whether it is called `draft` yet.

    Where the file system allows, it has no name, so that not even SIGKILL leaves a part of it.
    """
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_OWN_DESCRIPTORS):
        with contextlib.suppress(OSError):
            return os.open(draft.parent, os.O_WRONLY | os.O_TMPFILE, mode), False
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    return os.open(draft, flags, mode), True
