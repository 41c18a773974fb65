"""Follows the ranks' lines in the logs of a local group's pods."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from pathlib import Path

from kubecollective.client.output import MARKED_LINE
from kubecollective_worker.host.logs import Log

#: Gets a role, a rank, a pod, and one line without its ending.
OnLine = Callable[[str, int, str, str], None]

_POLL_SECONDS = 0.1


class LogFollower:
    """Reading a log also gives its space back to the file system, so every log is read."""

    def __init__(self, folder: Path, on_line: OnLine) -> None:
        self._folder, self._on_line = folder, on_line
        self._logs: dict[str, Log] = {}
        self._error: Exception | None = None
        self._lock = threading.RLock()
        self._closed = threading.Event()
        threading.Thread(target=self._follow, name="kubecollective-logs", daemon=True).start()

    def catch_up(self) -> None:
        """Pass on the lines so far. Raise once what `on_line` raised, as on a closed pipe."""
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
            with contextlib.suppress(FileNotFoundError):  # The open logs outlive their folder.
                for path in sorted(self._folder.iterdir()):
                    if path.name not in self._logs:
                        self._logs[path.name] = Log(path, mark="")
            for name, log in self._logs.items():
                while lines := log.new_lines().splitlines():
                    for line in lines:
                        self._pass_on(name, line.decode(errors="replace"))

    def _pass_on(self, log_name: str, line: str) -> None:
        if marked := MARKED_LINE.fullmatch(line):
            role, pod, _ = log_name.split(".")
            try:
                self._on_line(role, int(marked[1]), pod, marked[2])
            except Exception as error:
                self._error = self._error or error
