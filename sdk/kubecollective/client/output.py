"""Splits the ranks' output into lines, so that the output of two ranks never shares a line."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable

#: A callback for a rank and one line, with its ending: "\n", or the "\r" of a progress bar.
Output = Callable[[int, str], None]

#: Matches a line that a rank printed in a pod's log. The groups are the rank and the text.
RANK_LOG_LINE = re.compile(r"\[rank (\d+)\] ?(.*)", re.DOTALL)

_MAX_LINE_BYTES = 1 << 16


def print_line(rank: int, line: str) -> None:
    text = f"[rank {rank}] {line}"
    try:
        print(text, end="", flush=True)
    except UnicodeEncodeError:
        encoding = sys.stdout.encoding
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


class LineBuffer:
    """Buffers each rank's output, and passes whole lines to an `Output` callback."""

    def __init__(self, output: Output | None) -> None:
        self._output = output
        self._partial: dict[int, bytes] = {}

    def add(self, rank: int, data: bytes) -> None:
        if self._output is None:
            return
        for line in (self._partial.pop(rank, b"") + data).splitlines(keepends=True):
            if line.endswith((b"\n", b"\r")):
                self._output(rank, line.decode(errors="replace"))
            elif len(line) > _MAX_LINE_BYTES:
                self._output(rank, line.decode(errors="replace") + "\n")
            else:
                self._partial[rank] = line

    def finish(self) -> None:
        """Pass on the lines that have no ending yet."""
        for rank in sorted(self._partial):
            self.add(rank, b"\n")
