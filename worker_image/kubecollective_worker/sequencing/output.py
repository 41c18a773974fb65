"""Merges overlapping chunks of the ranks' output into one stream for each rank."""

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
        emitted = self._offsets.get(rank, 0)
        new = chunk.data[max(emitted - chunk.offset, 0) :]
        if not new:
            return
        if chunk.offset > emitted:
            self._emit(rank, OMISSION)
        self._emit(rank, new)
        self._offsets[rank] = chunk.offset + len(chunk.data)
