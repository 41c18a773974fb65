"""Reads what this process's control group says about memory, on cgroup v1 and v2."""

from __future__ import annotations

import contextlib
import re
import sys
from pathlib import Path

MOUNT_POINT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def oom_kills() -> int:
    """How many of this container's processes were killed for lack of memory."""
    counters = _read("memory.events") or _read("memory.oom_control")
    found = re.search(r"^oom_kill (\d+)", counters, re.MULTILINE)
    return int(found[1]) if found else 0


def kills_all_together() -> bool:
    """Whether a lack of memory kills every process here, as the kubelet arranges on cgroup v2."""
    return _read("memory.oom.group").strip() == "1"


def free_memory() -> int:
    """The bytes that this container may still allocate. Cached files give way, and do not count."""
    limit = (_read("memory.max") or _read("memory.limit_in_bytes")).strip()
    used = re.findall(r"^(?:anon|rss|shmem) (\d+)", _read("memory.stat"), re.MULTILINE)
    return max(int(limit) - sum(map(int, used)), 0) if limit.isdecimal() else sys.maxsize


def _read(name: str) -> str:
    for folder in _folders():
        with contextlib.suppress(OSError):
            return (folder / name).read_text()
    return ""


def _folders() -> list[Path]:
    """Where our own cgroup may be.

    Most containers have it at the top of the mount. But a privileged one on v2 sees its node's
    whole tree, as does a process on a host, and there the top counts everybody's kills or none.
    """
    try:
        entries = [line.split(":", 2) for line in MEMBERSHIP.read_text().splitlines()]
    except OSError:
        return []
    paths = {controllers: path.lstrip("/") for _, controllers, path in entries}
    if "memory" in paths:
        return [MOUNT_POINT / "memory" / paths["memory"], MOUNT_POINT / "memory"]
    own = MOUNT_POINT / paths.get("", "")
    return [own if own.is_dir() else MOUNT_POINT]
