"""The file in which a rank notes its steps, for the agent.

Unlike a request to the rank, it can be read while the rank holds the GIL, and after it has died.
"""

from __future__ import annotations

import contextlib
import fcntl
import marshal
import os
from pathlib import Path

from kubecollective_worker.contracts.progress import CollectiveSeconds, Steps
from kubecollective_worker.host import rundir

#: Every note has this size, so that one write replaces all of the last.
_BYTES = 512
#: Fixed, because the script may run on another Python than the agent.
_MARSHAL_VERSION = 4


class Writer:
    """Raises `BlockingIOError` while another process of the same rank has one."""

    def __init__(self, rank: int) -> None:
        self._file = open(os.open(_path(rank), os.O_WRONLY | os.O_CREAT, 0o600), "wb", 0)  # noqa: SIM115
        try:
            # Unlike with `flock`, a forked child such as a data loader's does not keep this lock.
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self.close()
            raise

    def write(self, steps: Steps) -> None:
        """It runs between two steps, for which JSON is too slow."""
        fields = [tuple(field) if isinstance(field, tuple) else field for field in steps]
        os.pwrite(self._file.fileno(), marshal.dumps(fields, _MARSHAL_VERSION).ljust(_BYTES), 0)

    def close(self) -> None:
        self._file.close()


def read(rank: int) -> Steps | None:
    """Do not call it in a process that has a `Writer`: closing any descriptor ends its lock."""
    unreadable = contextlib.suppress(OSError, EOFError, ValueError, TypeError)
    with unreadable, _path(rank).open("rb", 0) as file:
        # A read beside a write may get parts of two notes.
        reads = (os.pread(file.fileno(), _BYTES, 0) for _ in range(10))
        for first, second in zip(reads, reads, strict=True):
            if first == second:
                steps = Steps(*marshal.loads(first))
                measured = steps.collectives and CollectiveSeconds(*steps.collectives)
                return steps._replace(collectives=measured)
    return None


def _path(rank: int) -> Path:
    return rundir.rank_file(rank, "steps")
