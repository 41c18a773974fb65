"""A rank's output, from its file to the pod's log.

Each process writes to a file of its own. A file never blocks the writer, and keeps the last words
of a process that crashed. What has been copied is given back to the file system.
"""

from __future__ import annotations

import ctypes
import os
import re
from pathlib import Path

from kubecollective_worker.contracts.calls import OutputChunk
from kubecollective_worker.contracts.protocol import MAX_LOG_TAIL

#: How much of a process's output can still be read after it has been copied.
KEPT = 1 << 20
_LONGEST_LINE = 1 << 14
_LINE_END = re.compile(rb"\r\n|\r|\n")
_NATIVE_FRAME = re.compile(
    rb"^(\[rank\d+\]: )? ?(frame #\d+: |/\S+\(\S*\+0x|Extension modules: ).*\n", re.MULTILINE
)
_PUNCH_HOLE_KEEPING_SIZE = 3


def read_from(descriptor: int, origin: int, offset: int = 0) -> OutputChunk:
    """What was written from `offset` bytes past `origin` on, or the last `KEPT` bytes of that."""
    size = os.fstat(descriptor).st_size
    start = max(origin + offset, size - KEPT)
    data = os.pread(descriptor, size - start, start) if size > start else b""
    return OutputChunk(start - origin, data)


class Log:
    def __init__(self, path: Path, mark: str) -> None:
        self._path = path
        self._mark = mark.encode()
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._copied = self._released = 0

    def new_lines(self, final: bool = False) -> bytes:
        """The whole lines that are new, each with the rank's mark. `final` takes the rest too."""
        size = os.fstat(self._descriptor).st_size
        wanted = size - self._copied if final else min(size - self._copied, KEPT)
        if wanted <= 0:
            return b""
        data = os.pread(self._descriptor, wanted, self._copied)
        *lines, rest = _LINE_END.split(data)
        if rest and (final or len(rest) > _LONGEST_LINE):
            lines, rest = [*lines, rest], b""
        self._copied += len(data) - len(rest)
        self._release()
        return b"".join(self._mark + line + b"\n" for line in lines)

    def read(self, origin: int, offset: int = 0) -> OutputChunk:
        return read_from(self._descriptor, origin, offset)

    def tail(self) -> str:
        """The end of the output, without the native stack traces that would crowd the cause out."""
        size = os.fstat(self._descriptor).st_size
        data = self.read(max(0, size - 16 * MAX_LOG_TAIL)).data
        return _NATIVE_FRAME.sub(b"", data)[-MAX_LOG_TAIL:].decode(errors="replace")

    def close(self) -> None:
        os.close(self._descriptor)

    def remove(self) -> None:
        self.close()
        self._path.unlink(missing_ok=True)

    def _release(self) -> None:
        if self._copied - self._released > 2 * KEPT:
            self._released = self._copied - KEPT
            ctypes.CDLL(None).fallocate(
                self._descriptor,
                _PUNCH_HOLE_KEEPING_SIZE,
                ctypes.c_int64(0),
                ctypes.c_int64(self._released),
            )
