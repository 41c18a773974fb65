"""Reads a rank's log file, to copy it to the pod's log.

Each process writes to a file of its own. A file never blocks the writer, and keeps the log tail of
a process that crashed. The disk space of what has been copied is freed.
"""

from __future__ import annotations

import ctypes
import os
import re
from pathlib import Path

from kubecollective_worker.contracts import streams
from kubecollective_worker.contracts.calls import OutputChunk
from kubecollective_worker.contracts.protocol import MAX_LOG_TAIL

#: How much of a process's output can still be read after it has been copied.
RETAINED_BYTES = 1 << 20
_MAX_LINE_BYTES = 1 << 14
_BLOCK_BYTES = 1 << 18
_NATIVE_FRAME = re.compile(
    rb"^(\[rank\d+\]: )? ?(frame #\d+: |/\S+\(\S*\+0x|Extension modules: ).*\n", re.MULTILINE
)
_PUNCH_HOLE_KEEPING_SIZE = 3


def read_from(descriptor: int, origin: int, offset: int = 0) -> OutputChunk:
    """Read from `origin + offset` to the end of the file, but only the last `RETAINED_BYTES`."""
    size = os.fstat(descriptor).st_size
    start = max(origin + offset, size - RETAINED_BYTES)
    data = os.pread(descriptor, size - start, start) if size > start else b""
    return OutputChunk(start - origin, data)


class Log:
    """Follows one log file, as `tail -f` does, and puts `prefix` before each line."""

    def __init__(self, path: Path, prefix: str) -> None:
        self._path = path
        self._prefix = prefix.encode()
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._copied = self._freed = self._skipped = 0
        self._lines = streams.Lines(_MAX_LINE_BYTES)
        self._after_return = {False: False, True: False}

    @property
    def backlog(self) -> int:
        """How many bytes `new_lines` has yet to read."""
        return max(0, os.fstat(self._descriptor).st_size - self._copied)

    def new_lines(self, final: bool = False) -> list[tuple[bool, bytes]]:
        """The next blocks of prefixed lines, each with whether it is of standard error.

        There may be more while there is a `backlog`. `final` includes unfinished last lines.
        """
        data = os.pread(self._descriptor, _BLOCK_BYTES, self._copied)
        self._copied += len(data)
        self._free_disk_space()
        rest = self._lines.add(data)
        return self._prefixed(rest + self._lines.finish() if final and not self.backlog else rest)

    def _prefixed(self, blocks: list[tuple[bool, bytes]]) -> list[tuple[bool, bytes]]:
        prefixed = []
        if self._skipped and blocks:
            note = b"(%d bytes are left out: the log was read too slowly)\n" % self._skipped
            prefixed, self._skipped = [(False, self._prefix + note)], 0
        for stderr, block in blocks:
            # In a log, a carriage return has already ended its line.
            text = block.removeprefix(b"\n") if self._after_return[stderr] else block
            self._after_return[stderr] = block.endswith(b"\r")
            if text := text.replace(b"\r\n", b"\n").replace(b"\r", b"\n"):
                lines = text[:-1].replace(b"\n", b"\n" + self._prefix)
                prefixed.append((stderr, self._prefix + lines + b"\n"))
        return prefixed

    def limit_backlog(self, limit: int) -> None:
        """Drop the oldest output beyond `limit` bytes. The next line says how much that was."""
        if (excess := self.backlog - limit) > 0:
            self._copied += excess
            self._skipped += excess
            self._free_disk_space()

    def read(self, origin: int, offset: int = 0) -> OutputChunk:
        return read_from(self._descriptor, origin, offset)

    def last_bytes(self, count: int) -> bytes:
        return self.read(max(0, os.fstat(self._descriptor).st_size - count)).data

    def tail(self) -> str:
        """The end of the output, without native stack traces, which would crowd out the cause."""
        data = streams.unmarked(self.last_bytes(16 * MAX_LOG_TAIL))
        return _NATIVE_FRAME.sub(b"", data)[-MAX_LOG_TAIL:].decode(errors="replace")

    def close(self) -> None:
        os.close(self._descriptor)

    def unlink(self) -> None:
        """Free the file's name. It can still be read until it is closed."""
        self._path.unlink(missing_ok=True)

    def _free_disk_space(self) -> None:
        if self._copied - self._freed > 2 * RETAINED_BYTES:
            self._freed = self._copied - RETAINED_BYTES
            ctypes.CDLL(None).fallocate(
                self._descriptor,
                _PUNCH_HOLE_KEEPING_SIZE,
                ctypes.c_int64(0),
                ctypes.c_int64(self._freed),
            )
