"""The run directory: the files through which the processes of one pod find each other."""

from __future__ import annotations

import fcntl
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

VARIABLE = "KUBECOLLECTIVE_RUN_DIR"


def path() -> Path:
    """The run directory, which is created if it is missing."""
    folder = Path(os.environ.get(VARIABLE) or f"{tempfile.gettempdir()}/kubecollective")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def submitted_code() -> Path:
    """The pod's copy of the folder that `kubectl collective submit` sent, if it has one."""
    return path() / "code"


def process_file(pid: int, kind: str) -> Path:
    """A file that belongs to one process: its "log", "trace" or "stack", or its probe's "sock"."""
    return path() / f"{pid}.{kind}"


def rank_file(rank: int, kind: str) -> Path:
    """A file in which the processes of one rank's command leave notes for the agent."""
    return path() / f"rank-{rank}.{kind}"


def sent_folder(folder_id: str) -> Path:
    """The pod's copy of a folder that `kubectl collective run` sends."""
    return path() / "folders" / folder_id


def forget_rank(rank: int) -> None:
    """Remove the notes of an earlier command or process."""
    for file in path().glob(f"rank-{rank}.*"):
        file.unlink(missing_ok=True)


def sweep() -> None:
    """Remove the files of processes that no longer exist."""
    for file in path().iterdir():
        if file.stem.isdigit() and not os.path.exists(f"/proc/{file.stem}"):
            file.unlink(missing_ok=True)


def forget_last_container() -> None:
    """The directory outlives a container, and the next one hands out the same pids again."""
    draining().unlink(missing_ok=True)
    for file in path().iterdir():
        if file.stem.isdigit():
            file.unlink(missing_ok=True)


def save_container_environment(environment: Mapping[str, str]) -> None:
    (path() / "environment").write_text(json.dumps(dict(environment)))


def container_environment() -> dict[str, str]:
    """The environment as the pod spec made it, before Ray changed it for its workers."""
    try:
        return dict(json.loads((path() / "environment").read_text()))
    except FileNotFoundError:
        return dict(os.environ)


def draining() -> Path:
    """The file that exists once Kubernetes has asked the pod to stop."""
    return path() / "draining"


def delay_shutdown() -> IO[bytes]:
    """Keep Ray running in a terminating pod until the returned file closes or this process ends."""
    lock = (path() / "lock").open("wb")
    fcntl.flock(lock, fcntl.LOCK_SH)
    return lock


def wait_until_shutdown_allowed() -> None:
    """Block until no process holds a `delay_shutdown` lock."""
    with (path() / "lock").open("wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
