"""Runs a user's command under a subreaper, so that its whole process tree can be stopped."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from kubecollective_worker.host import rundir, subreaper


class Process:
    """Starts `argv` with no shell. The whole tree is killed if this process dies."""

    def __init__(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        cwd: str | Path | None = None,
        output: IO[bytes] | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self._subreaper = subprocess.Popen(
            [sys.executable, "-I", "-S", subreaper.__file__, *argv],
            env=env,
            cwd=cwd,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            bufsize=0,
            pass_fds=pass_fds,
            # A signal to this process's group would kill the subreaper, and orphan the tree.
            start_new_session=True,
        )
        assert self._subreaper.stdin
        self._control_pipe = self._subreaper.stdin
        os.set_blocking(self._control_pipe.fileno(), False)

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

    def lease(self, until: float) -> None:
        """Have the tree killed at this `time.monotonic`, unless a later lease comes before then.

        That holds even if this process hangs.
        """
        self._request("lease", until)

    def terminate(self, grace: float) -> None:
        """Send SIGTERM to the command, and have its tree killed after `grace` seconds.

        Helpers such as data loader workers get no signal while the command saves its work. If the
        command is a wrapper, the script below it that uses torch gets SIGTERM too. Only the first
        call counts.
        """
        self._request("terminate", time.monotonic() + grace, *(self._to_script() if grace else ()))

    def stop(self, grace: float) -> None:
        """Terminate the tree, and wait until it is gone."""
        self.terminate(grace)
        try:
            self.wait(grace)
        finally:
            self._control_pipe.close()
        self.wait()

    def _request(self, *words: object) -> None:
        with contextlib.suppress(BrokenPipeError, ValueError):
            self._control_pipe.write(" ".join(map(str, words)).encode() + b"\n")
            self._subreaper.send_signal(signal.SIGCONT)  # A stopped one would never obey.

    def _to_script(self) -> list[int]:
        """The topmost process that has imported torch, and its ancestors within the tree."""
        tree = subreaper.descendants(self.pid)
        pid = next((pid for pid in tree if rundir.process_file(pid, "sock").exists()), 0)
        parents, chain = subreaper.parents(), []
        while pid in tree:
            chain.append(pid)
            pid = parents.get(pid, 0)
        return chain
