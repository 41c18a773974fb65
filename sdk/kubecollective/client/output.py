"""Splits the ranks' output into lines, so that the output of two ranks never shares a line."""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from collections.abc import Callable

from kubecollective_worker.contracts.streams import Lines

#: A callback for a rank and one line, with its ending: "\n", or the "\r" of a progress bar.
#: A line of standard error is a `StderrLine`.
Output = Callable[[int, str], None]

#: Matches a line that a rank printed in a pod's log. The groups are the rank and the text.
RANK_LOG_LINE = re.compile(r"\[rank (\d+)\] ?(.*)", re.DOTALL)

_MAX_LINE_BYTES = 1 << 16


class StderrLine(str):
    """A line that its rank wrote to standard error."""

    __slots__ = ()


def print_line(rank: int, line: str) -> None:
    text, stream = f"[rank {rank}] {line}", sys.stderr if type(line) is StderrLine else sys.stdout
    try:
        print(text, end="", file=stream, flush=True)
    except UnicodeEncodeError:
        escaped = text.encode(stream.encoding, "backslashreplace").decode(stream.encoding)
        print(escaped, end="", file=stream, flush=True)


class LineBuffer:
    """Buffers each rank's output, and passes whole lines to an `Output` callback."""

    def __init__(self, output: Output | None) -> None:
        self._output = output
        self._lines: dict[int, Lines] = defaultdict(lambda: Lines(_MAX_LINE_BYTES))

    def add(self, rank: int, data: bytes) -> None:
        if self._output:
            self._pass_on(rank, self._lines[rank].add(data))

    def finish(self) -> None:
        """Pass on the lines that have no ending yet."""
        for rank in sorted(self._lines):
            self._pass_on(rank, self._lines[rank].finish())

    def _pass_on(self, rank: int, blocks: list[tuple[bool, bytes]]) -> None:
        assert self._output
        for stderr, block in blocks:
            for line in block.splitlines(keepends=True):
                self._output(rank, (StderrLine if stderr else str)(line.decode(errors="replace")))
