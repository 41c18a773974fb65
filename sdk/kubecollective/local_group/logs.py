"""Follows the log files of a local group's pods, and passes the ranks' lines to a callback."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from pathlib import Path

from kubecollective.client.output import RANK_LOG_LINE, StderrLine
from kubecollective_worker.host.logs import Log

#: A callback for a role, a rank, a pod, and one line without its ending.
OnLine = Callable[[str, int, str, str], None]

_POLL_SECONDS = 0.1


class LogFollower:
    """A thread that reads every log in a folder.

    Logs with no rank lines are read too, because reading a log frees its disk space.
    """

    def __init__(self, folder: Path, on_line: OnLine) -> None:
        self._folder, self._on_line = folder, on_line
        self._logs: dict[str, Log] = {}
        self._error: Exception | None = None
        self._lock = threading.RLock()
        self._closed = threading.Event()
        threading.Thread(target=self._follow, name="kubecollective-logs", daemon=True).start()

    def flush(self) -> None:
        """Pass on all lines written so far.

        If `on_line` has raised, as it does on a closed pipe, that exception is raised here, once.
        """
        self._read()
        if error := self._error:
            self._error = None
            raise error

    def close(self) -> None:
        with self._lock:
            self._read()
            self._closed.set()
            while self._logs:
                self._logs.popitem()[1].close()

    def _follow(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            self._read()

    def _read(self) -> None:
        with self._lock:
            if self._closed.is_set():
                return
            # Open logs stay readable without the folder.
            with contextlib.suppress(FileNotFoundError):
                for path in sorted(self._folder.iterdir()):
                    if path.name not in self._logs:
                        self._logs[path.name] = Log(path, prefix="")
            for name, log in self._logs.items():
                while log.backlog:
                    for stderr, block in log.new_lines():
                        for line in block.splitlines():
                            self._emit(name, line.decode(errors="replace"), stderr)

    def _emit(self, log_name: str, line: str, stderr: bool) -> None:
        if matched := RANK_LOG_LINE.fullmatch(line):
            role, pod, _ = log_name.split(".")
            try:
                self._on_line(
                    role, int(matched[1]), pod, (StderrLine if stderr else str)(matched[2])
                )
            except Exception as error:
                self._error = self._error or error
