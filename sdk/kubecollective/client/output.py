"""What ranks print, cut into lines so that the ranks' words do not run into each other."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable

#: Gets a rank and one line, with its ending: "\n", or the "\r" of a progress bar.
Output = Callable[[int, str], None]

#: A line of a pod's log that a rank printed: the rank, and the text.
MARKED_LINE = re.compile(r"\[rank (\d+)\] ?(.*)", re.DOTALL)

_LONGEST_LINE = 1 << 16


def print_line(rank: int, line: str) -> None:
    text = f"[rank {rank}] {line}"
    try:
        print(text, end="", flush=True)
    except UnicodeEncodeError:
        encoding = sys.stdout.encoding
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


class Lines:
    def __init__(self, output: Output | None) -> None:
        self._output = output
        self._partial: dict[int, bytes] = {}

    def add(self, rank: int, data: bytes) -> None:
        if self._output is None:
            return
        for line in (self._partial.pop(rank, b"") + data).splitlines(keepends=True):
            if line.endswith((b"\n", b"\r")):
                self._output(rank, line.decode(errors="replace"))
            elif len(line) > _LONGEST_LINE:
                self._output(rank, line.decode(errors="replace") + "\n")
            else:
                self._partial[rank] = line

    def finish(self) -> None:
        for rank in sorted(self._partial):
            self.add(rank, b"\n")
