"""Sends a rank's output to its log file, and reads one call's part of it back."""

from __future__ import annotations

import contextlib
import faulthandler
import io
import os
import sys
from typing import Any

from kubecollective_worker.contracts import streams
from kubecollective_worker.contracts.calls import OutputChunk
from kubecollective_worker.host import logs, rundir


class _MarkedAsStderr(io.FileIO):
    def write(self, data: Any, /) -> int:
        super().write(streams.as_stderr(bytes(data)))
        return len(data)


def redirect_to_log() -> int:
    """Point standard output and error at this process's log file, and return its descriptor."""
    flags = os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
    log = os.open(rundir.process_file(os.getpid(), "log"), flags, 0o600)
    for descriptor in (1, 2):
        os.dup2(log, descriptor)
    sys.stdout = open(1, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    marked = io.BufferedWriter(_MarkedAsStderr(2, "w", closefd=False))
    sys.stderr = io.TextIOWrapper(marked, errors="backslashreplace", line_buffering=True)
    faulthandler.enable(2)
    return log


class LogOutput:
    """What is written to the log from now on. Implements `core.CallOutput`."""

    def __init__(self, log: int) -> None:
        self._log = log
        self.origin = os.fstat(log).st_size

    def read(self) -> OutputChunk:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(ValueError, OSError):
                stream.flush()
        return logs.read_from(self._log, self.origin)
