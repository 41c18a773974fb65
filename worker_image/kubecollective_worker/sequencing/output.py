"""Merges overlapping chunks of the ranks' output into one stream for each rank, and caps them."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from kubecollective_worker.contracts.calls import OutputChunk

#: Replaces output that was lost because a rank printed faster than it could be forwarded.
OMISSION = b"\n[some output is left out here; see kubectl collective logs]\n"


class OutputMerger:
    """Calls `emit(rank, data)` once for each new byte range, and marks gaps with `OMISSION`."""

    def __init__(self, emit: Callable[[int, bytes], None]) -> None:
        self._emit = emit
        self._offsets: dict[int, int] = {}

    def offsets(self, ranks: Iterable[int]) -> dict[int, int]:
        """The offset at which the next read of each rank's output should start."""
        return {rank: self._offsets.get(rank, 0) for rank in ranks}

    def add(self, rank: int, chunk: OutputChunk) -> None:
        if not chunk.data:
            return
        emitted = self._offsets.get(rank, 0)
        new = chunk.data[max(emitted - chunk.offset, 0) :]
        if not new:
            return
        if chunk.offset > emitted:
            self._emit(rank, OMISSION)
        self._emit(rank, new)
        self._offsets[rank] = chunk.offset + len(chunk.data)


class OutputBudget:
    """Keeps the output of `ranks` ranks within `size` bytes.

    Half of that is shared out evenly, and the rest goes to the first who need more. So a rank that
    prints a line never loses it to one that floods, and a rank that alone prints gets the most.
    """

    def __init__(self, size: int, ranks: int) -> None:
        self._spare = size // 2
        self._share = max(1, size // 2 // max(1, ranks))

    def fit(self, chunk: OutputChunk) -> OutputChunk:
        """The end of a rank's chunk. `OutputMerger` marks the gap before it."""
        extra = max(0, min(len(chunk.data) - self._share, self._spare))
        self._spare -= extra
        cut = max(0, len(chunk.data) - self._share - extra)
        return OutputChunk(chunk.offset + cut, chunk.data[cut:]) if cut else chunk
