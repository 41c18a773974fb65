"""Unpacks the folder that `kubectl collective submit` sent, in a pod."""

from __future__ import annotations

import gzip
import io
import os
import shutil
import stat
import tarfile
import zlib
from pathlib import Path, PurePosixPath


class BadArchive(Exception):
    """The parts are not a whole archive of a folder, or it cannot be written."""


def unpack(parts: Path, folder: Path) -> None:
    """Create `folder` from the parts, whole or not at all.

    One that exists is left alone: it has what the job wrote before its container was restarted.
    """
    if folder.exists():
        return
    draft = folder.with_suffix(".partial")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        packed = b"".join(part.read_bytes() for part in sorted(parts.glob("part-*")))
        # tarfile alone would stop reading before gzip's checksum.
        with tarfile.open(fileobj=io.BytesIO(gzip.decompress(packed)), mode="r:") as archive:
            _extract(archive, draft)
    except (OSError, EOFError, zlib.error, tarfile.TarError) as error:
        raise BadArchive(str(error)) from error
    draft.rename(folder)


def _extract(archive: tarfile.TarFile, folder: Path) -> None:
    """Make every folder first, and replace nothing, so that no path can lead through a symlink."""
    folder.mkdir()
    for member in archive:
        name = PurePosixPath(member.name)
        if name.is_absolute() or ".." in name.parts:
            raise BadArchive(f"{member.name!r} is not a path inside the folder")
        (folder / (name if member.isdir() else name.parent)).mkdir(parents=True, exist_ok=True)
    for member in archive:
        path = folder / member.name
        if member.issym():
            path.symlink_to(member.linkname)
        elif member.isfile() and (content := archive.extractfile(member)):
            with path.open("xb") as file:
                shutil.copyfileobj(content, file)
                os.fchmod(file.fileno(), stat.S_IMODE(member.mode) | stat.S_IRUSR | stat.S_IWUSR)
        elif not member.isdir():
            raise BadArchive(f"{member.name!r} is not a file, a folder or a symlink")
