"""Runs a user's command under a subreaper, so that its whole process tree can be stopped."""

from __future__ import annotations

import contextlib
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from kubecollective_worker.host import subreaper


class Process:
    """Starts `argv` with no shell. The whole tree is killed if this process dies."""

    def __init__(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        cwd: str | Path | None = None,
        output: IO[bytes] | None = None,
    ) -> None:
        self._subreaper = subprocess.Popen(
            [sys.executable, "-I", "-S", subreaper.__file__, *argv],
            env=env,
            cwd=cwd,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            bufsize=0,
            # Ray kills an actor's process group with it, which would orphan the tree.
            start_new_session=True,
        )
        assert self._subreaper.stdin
        self._control_pipe = self._subreaper.stdin

    @property
    def pid(self) -> int:
        """The pid of the subreaper, the command's parent. It exits once the whole tree has."""
        return self._subreaper.pid

    @property
    def subreaper_killed(self) -> bool:
        """Whether `wait` found that a signal ended the subreaper, and not the command."""
        return (self._subreaper.returncode or 0) < 0

    def wait(self, timeout: float | None = None) -> int | None:
        """The exit code (128 + N after signal N), or None if it still runs after `timeout`."""
        try:
            code = self._subreaper.wait(timeout)
        except subprocess.TimeoutExpired:
            return None
        self._control_pipe.close()
        return code if code >= 0 else 128 - code

    def stop(self, grace: float) -> None:
        """Send SIGTERM, then SIGKILL to what is left after `grace` seconds, and wait."""
        with contextlib.suppress(BrokenPipeError, ValueError):
            self._control_pipe.write(b"\0")
        try:
            self.wait(grace)
        finally:
            self._control_pipe.close()
        self.wait()
