"""Reads a rank's log file, to copy it to the pod's log.

Each process writes to a file of its own. A file never blocks the writer, and keeps the log tail of
a process that crashed. The disk space of what has been copied is freed.
"""

from __future__ import annotations

import ctypes
import os
import re
from pathlib import Path

from kubecollective_worker.contracts.calls import OutputChunk
from kubecollective_worker.contracts.protocol import MAX_LOG_TAIL

#: How much of a process's output can still be read after it has been copied.
RETAINED_BYTES = 1 << 20
_MAX_LINE_BYTES = 1 << 14
_LINE_END = re.compile(rb"\r\n|\r|\n")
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
        self._copied = self._freed = 0

    def new_lines(self, final: bool = False) -> bytes:
        """The complete lines since the last call, prefixed. `final` includes an unfinished one."""
        size = os.fstat(self._descriptor).st_size
        wanted = size - self._copied if final else min(size - self._copied, RETAINED_BYTES)
        if wanted <= 0:
            return b""
        data = os.pread(self._descriptor, wanted, self._copied)
        *lines, rest = _LINE_END.split(data)
        if rest and (final or len(rest) > _MAX_LINE_BYTES):
            lines, rest = [*lines, rest], b""
        self._copied += len(data) - len(rest)
        self._free_disk_space()
        return b"".join(self._prefix + line + b"\n" for line in lines)

    def read(self, origin: int, offset: int = 0) -> OutputChunk:
        return read_from(self._descriptor, origin, offset)

    def tail(self) -> str:
        """The end of the output, without native stack traces, which would crowd out the cause."""
        size = os.fstat(self._descriptor).st_size
        data = self.read(max(0, size - 16 * MAX_LOG_TAIL)).data
        return _NATIVE_FRAME.sub(b"", data)[-MAX_LOG_TAIL:].decode(errors="replace")

    def close(self) -> None:
        os.close(self._descriptor)

    def remove(self) -> None:
        self.close()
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
