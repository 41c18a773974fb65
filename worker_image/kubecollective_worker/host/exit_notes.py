"""The files in which a job's script says why it is failing. Its agent reads them when it ends."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from kubecollective_worker.contracts.heartbeat import Fault
from kubecollective_worker.host import rundir


class Note(NamedTuple):
    """A failed operation, an uncaught exception, or the start of the interpreter's exit."""

    #: Seconds since 1970.
    time: float
    fault: Fault
    #: The exception's type and message, if there was one.
    error: str = ""


def torch_error_file(rank: int) -> Path:
    """Where a function with torch's `@record` decorator writes its exception."""
    return rundir.rank_file(rank, "error.json")


def _file(rank: int) -> Path:
    return rundir.rank_file(rank, "exit.json")


def write(rank: int, notes: Iterable[Note]) -> None:
    new = rundir.process_file(os.getpid(), "notes")
    new.write_text(json.dumps(list(notes)))
    new.replace(_file(rank))


def read(rank: int) -> list[Note]:
    with contextlib.suppress(OSError, ValueError):
        stored = json.loads(_file(rank).read_text())
        return [Note(time, Fault(fault), error) for time, fault, error in stored]
    return []


def read_torch_error(rank: int) -> tuple[float, str, str] | None:
    """When torch's error file was written, and the exception and the traceback in it."""
    file = torch_error_file(rank)
    # The script may write the file itself, in any form.
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        recorded = json.loads(file.read_text())["message"]
        traceback = str(recorded["extraInfo"]["py_callstack"])
        # The file's own timestamp has whole seconds, which cannot tell a cause from its effects.
        return file.stat().st_mtime, str(recorded["message"]), traceback
    return None
