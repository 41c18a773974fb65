"""Do slow set-up once, even when two checkouts ask at the same time or a run is interrupted."""

import fcntl
import hashlib
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hack import paths


def digest(*parts: str | bytes) -> str:
    """A short hash of the parts."""
    joined = b"\0".join(part.encode() if isinstance(part, str) else part for part in parts)
    return hashlib.sha256(joined).hexdigest()[:12]


@contextmanager
def locked(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f"{path.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def cached(name: str, doing: str, fill: Callable[[Path], object]) -> Path:
    """Return the cache's folder `name`. `fill` fills it first, unless an earlier call has."""
    folder = paths.cache() / name
    complete = folder / ".complete"
    with locked(folder):
        if not complete.exists():
            print(f"{doing} (once)", file=sys.stderr, flush=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            complete.touch()
    return folder
