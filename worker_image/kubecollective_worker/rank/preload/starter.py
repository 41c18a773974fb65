"""Starts one rank's command again and again, each time from a waiting process if that is safe."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from kubecollective_worker.contracts import streams
from kubecollective_worker.host.process import Process
from kubecollective_worker.rank import launcher
from kubecollective_worker.rank.preload.folder import RECORD, VARIABLE, WAIT, Folder

_PYTHON = re.compile(r"python[\d.]*t?")
#: With -E, -I or -S, Python would not load `sitecustomize`.
_SHEBANG = re.compile(rb"#!.*python[\d.]*t?( +-[^EIS\s]+)? *\n")
_MOST_SHEBANG_BYTES = 256
#: A process that is stuck in a mount must not hold up the agent.
_STOP_SECONDS = 0.5


@dataclass(frozen=True)
class Command:
    argv: tuple[str, ...]
    environment: Mapping[str, str]
    cwd: Path | None = None
    #: A new file for its output. None for the output of this process.
    log: Path | None = None

    def start(self, notice: str = "", **variables: str) -> Process:
        """Start it cold, with `notice` as the first line of its standard error."""
        if self.log:
            self.log.unlink(missing_ok=True)
        with self.log.open("ab", 0) if self.log else contextlib.nullcontext() as output:
            if notice:
                line = streams.as_stderr(os.fsencode(f"kubecollective: {notice}\n"))
                os.write(output.fileno() if output else 2, line)
            return Process(self.argv, {**self.environment, **variables}, self.cwd, output)


@dataclass(frozen=True)
class ImportRecord:
    """The files of these names in a `Folder`, to be taken to another pod."""

    arguments: bytes
    imports: bytes


class Starter:
    def __init__(self, local_rank: int) -> None:
        self._folder, self._is_first = Folder(local_rank), local_rank == 0
        #: The latest command that can be preloaded, and the `_identity` that it had.
        self._latest: tuple[Command, object] | None = None
        self._waiting: Process | None = None
        self._release: int | None = None
        #: Why no process waits.
        self._why_cold = ""

    def start(self, command: Command) -> Process:
        identity = _identity(command)
        if self._latest and self._latest[1] != identity:
            self.stop("the command has changed")
        elif self._waiting and (code := self._waiting.wait(0)) is not None:
            self.stop(f"the waiting process has exited with {code}")
        waiting, why, held = self._waiting, self._why_cold, self._latest
        self._latest, self._waiting = (command, identity), None
        self._why_cold = "the last start ended before its imports were known"
        if waiting and held and self._release is not None:
            changed = held[0].environment.items() ^ command.environment.items()
            changes = {name: command.environment.get(name) for name, _ in changed}
            self._folder.changes.write_text(json.dumps(changes))
            self._folder.arguments.unlink(missing_ok=True)  # No other waits until this one runs.
            self._folder.in_spare.unlink(missing_ok=True)
            if command.log:
                self._folder.log.replace(command.log)
            os.write(self._release, b"\n")
            return waiting
        if unfit := _why_unfit(command):
            self._latest, self._why_cold = None, ""
            return command.start(self._notice(unfit))
        self._folder.empty()
        return command.start(self._notice(why), **{VARIABLE: RECORD})

    def prepare(self) -> None:
        """Have a process wait for the next start of the latest command, unless one does."""
        if self._waiting or not self._latest:
            return
        command, identity = self._latest
        # Without this proof that Python will hold the process, it could run the script at once.
        if identity != _identity(command) or not self._has_recorded(command):
            self._why_cold = "its Python has not loaded the runtime, as with -E, -I or -S"
            return
        try:
            self._open_release()
            held = replace(command, log=self._folder.log if command.log else None)
            self._waiting = held.start(**{VARIABLE: WAIT})
        except OSError as error:
            self._why_cold = f"no process could be started to wait: {error}"

    def import_record(self) -> ImportRecord | None:
        """What the running script has imported, if that was fit for a process to wait with."""
        with contextlib.suppress(OSError):
            if self._waiting:
                whole_lines = self._folder.imports.read_bytes().rpartition(b"\n")[:2]
                return ImportRecord(self._folder.arguments.read_bytes(), b"".join(whole_lines))
        return None

    def prepare_from(self, record: ImportRecord, command: Command) -> None:
        """Have a process wait for a command that has run only in another pod, as another rank."""
        self.stop()
        self._folder.empty()
        self._folder.arguments.write_bytes(record.arguments)
        self._folder.imports.write_bytes(record.imports)
        self._folder.in_spare.touch()
        self._latest = (command, _identity(command))
        self.prepare()

    def stop(self, why: str = "") -> None:
        """End the waiting process. None follows it before the next `start`."""
        if self._waiting:
            self._waiting.terminate(0)
            self._waiting.wait(_STOP_SECONDS)
        self._latest, self._waiting, self._why_cold = None, None, why

    def _notice(self, why: str) -> str:
        return f"starting cold: {why}" if why and self._is_first else ""

    def _open_release(self) -> None:
        if self._release is not None:
            os.close(self._release)
            self._release = None
        self._folder.release.unlink(missing_ok=True)
        os.mkfifo(self._folder.release, 0o600)
        self._release = os.open(self._folder.release, os.O_RDWR)

    def _has_recorded(self, command: Command) -> bool:
        """Whether the record is of the command's own process, and not of one that it started."""
        try:
            recorded = json.loads(self._folder.arguments.read_text())
        except (OSError, ValueError):
            return False
        program, *arguments = command.argv
        if _PYTHON.fullmatch(name := os.path.basename(program)):
            return bool(recorded[1:] == arguments)
        script, *rest = recorded[-len(command.argv) :]
        return (os.path.basename(script), rest) == (name, arguments)


def _why_unfit(command: Command) -> str:
    if launcher.names_a_launcher(command.argv):
        return "a launcher starts the script. Leave it out: the command runs once for each rank"
    if not (_PYTHON.fullmatch(os.path.basename(command.argv[0])) or _shebang(command)):
        return f"the command is {command.argv[0]}, and only Python itself can be preloaded"
    return ""


def _identity(command: Command) -> object:
    """All of a command that a process cannot change once it has started."""
    folder = None
    with contextlib.suppress(OSError):
        folder = os.stat(command.cwd or ".").st_ino
    return command.argv, command.cwd, folder, _shebang(command)


def _shebang(command: Command) -> bytes:
    """The first line of the program, if that is a Python script."""
    program = command.argv[0]
    if os.sep in program:
        program = os.path.join(command.cwd or "", program)
    with contextlib.suppress(OSError, ValueError):
        file = shutil.which(program, path=command.environment.get("PATH")) or ""
        with open(file, "rb") as script:
            if found := _SHEBANG.match(script.read(_MOST_SHEBANG_BYTES)):
                return found[0]
    return b""
