"""The mount table, as /proc/self/mountinfo gives it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Mount:
    root: Path  # the part of the file system that shows
    point: Path
    kind: str
    read_only: bool
    propagates: bool
    options: frozenset[str]  # the file system's own


def table() -> list[Mount]:
    return parse(Path("/proc/self/mountinfo").read_text())


def parse(mountinfo: str) -> list[Mount]:
    return [_mount(line) for line in mountinfo.splitlines()]


def holding(path: Path, mounts: Sequence[Mount]) -> Mount:
    """The mount that `path` is on: the deepest, and of those the newest."""
    above = [mount for mount in reversed(mounts) if path.is_relative_to(mount.point)]
    return max(above, key=lambda mount: len(mount.point.parts))


def _mount(line: str) -> Mount:
    of_mount, of_file_system = (half.split(" ") for half in line.split(" - ", 1))
    return Mount(
        root=_path(of_mount[3]),
        point=_path(of_mount[4]),
        kind=of_file_system[0],
        read_only="ro" in of_mount[5].split(","),
        propagates=any(tag.startswith("shared:") for tag in of_mount[6:]),
        options=frozenset(of_file_system[2].split(",")),
    )


def _path(escaped: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), escaped))
