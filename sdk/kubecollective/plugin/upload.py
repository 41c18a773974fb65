"""The files of a folder that `run` and `submit` send: those that git would not ignore.

git need not be installed.
"""

from __future__ import annotations

import heapq
import io
import os
import stat
import tarfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from kubecollective.errors import CallRefused
from kubecollective.plugin.gitignore import IgnoreRule, is_ignored, read_rules
from kubecollective_worker.contracts.builtin_calls import File
from kubecollective_worker.contracts.limits import MAX_ARGUMENT_BYTES, describe_size
from kubecollective_worker.contracts.submitted_code import MAX_ARCHIVE_BYTES

MAX_FILES = 20_000
_NEVER_SENT = frozenset({".git", "__pycache__"})
_ADVICE = "List what the command does not need in .gitignore"


def gather(folder: Path, left_out: Sequence[Path] = ()) -> dict[str, File]:
    """Read the files of the folder that are to be sent. `left_out` has paths within it.

    Sizes are checked before anything is read, so a forgotten data set is refused at once.
    """
    folder = folder.resolve()
    found: dict[Path, os.stat_result] = {}
    total = 0
    for path in _walk(folder, _inherited_rules(folder), {folder / each for each in left_out}):
        status = path.lstat()
        if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
            found[path] = status
            total += status.st_size
        if total > MAX_ARGUMENT_BYTES or len(found) > MAX_FILES:
            raise CallRefused(_too_much(folder, found))
    return {
        path.relative_to(folder).as_posix(): File(status.st_mode, zlib.compress(_content(path), 1))
        for path, status in found.items()
    }


def archive(folder: Path, files: Mapping[str, File]) -> bytes:
    """Pack what `gather` has read from the folder as tar.gz, for `submit`."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=6) as tar:
        for name, file in files.items():
            member, data = tarfile.TarInfo(name), zlib.decompress(file.data)
            member.mode = stat.S_IMODE(file.mode)
            if stat.S_ISLNK(file.mode):
                member.type, member.linkname = tarfile.SYMTYPE, os.fsdecode(data)
            else:
                member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    if packed.tell() > MAX_ARCHIVE_BYTES:
        largest = _largest({name: len(file.data) for name, file in files.items()})
        raise CallRefused(
            f"{folder.resolve()} compresses to more than the {describe_size(MAX_ARCHIVE_BYTES)} "
            f"that can be submitted. Its largest files, compressed: {largest}. {_ADVICE}"
        )
    return packed.getvalue()


def _content(path: Path) -> bytes:
    """Read a file, or a symlink itself as git does: its target may be private, or in the pod."""
    return os.fsencode(os.readlink(path)) if path.is_symlink() else path.read_bytes()


def _walk(folder: Path, rules: Sequence[IgnoreRule], left_out: set[Path]) -> Iterator[Path]:
    rules = [*rules, *read_rules(folder)]
    for path in sorted(folder.iterdir()):
        is_folder = path.is_dir() and not path.is_symlink()
        if path.name in _NEVER_SENT or path in left_out or is_ignored(path, is_folder, rules):
            continue
        if not is_folder:
            yield path
        elif not (path / "pyvenv.cfg").exists():
            yield from _walk(path, rules, left_out)


def _inherited_rules(folder: Path) -> Sequence[IgnoreRule]:
    """The enclosing repository's ignore rules, unless they would ignore the whole folder."""
    root = next((path for path in (folder, *folder.parents) if (path / ".git").exists()), None)
    if root is None:
        return []
    rules = read_rules(root, ".git/info/exclude")
    for part in folder.relative_to(root).parts:
        rules += read_rules(root)
        root /= part
        if is_ignored(root, True, rules):
            return []
    return rules


def _too_much(folder: Path, found: dict[Path, os.stat_result]) -> str:
    by_count = len(found) > MAX_FILES
    weights: dict[str, int] = {}
    for path, status in found.items():
        top = path.relative_to(folder).parts[0]
        weights[top] = weights.get(top, 0) + (1 if by_count else status.st_size)
    heaviest = max(weights, key=weights.__getitem__)
    limit = f"{MAX_FILES} files" if by_count else describe_size(MAX_ARGUMENT_BYTES)
    sizes = {path.relative_to(folder).as_posix(): status.st_size for path, status in found.items()}
    largest = "" if by_count else f"Its largest files so far: {_largest(sizes)}. "
    return (
        f"{folder} holds more than the {limit} that can be sent, most of it so far in "
        f"{heaviest}. {largest}{_ADVICE}"
    )


def _largest(sizes: Mapping[str, int]) -> str:
    """Name up to five files, but none that is tiny beside the largest."""
    names = heapq.nlargest(5, sizes, key=sizes.__getitem__)
    listed = (name for name in names if sizes[name] * 100 >= sizes[names[0]])
    return ", ".join(f"{name} ({describe_size(sizes[name])})" for name in listed)
