"""Joins overlapping pieces of the ranks' output into one stream for each, without repeats."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from kubecollective_worker.contracts.calls import OutputChunk

#: Stands where a rank printed faster than its output could be passed on.
OMISSION = b"\n[some output is left out here; see kubectl collective logs]\n"


class OutputMerger:
    def __init__(self, emit: Callable[[int, bytes], None]) -> None:
        self._emit = emit
        self._offsets: dict[int, int] = {}

    def offsets(self, ranks: Iterable[int]) -> dict[int, int]:
        """Where to read on from."""
        return {rank: self._offsets.get(rank, 0) for rank in ranks}

    def add(self, rank: int, piece: OutputChunk) -> None:
        known = self._offsets.get(rank, 0)
        new = piece.data[max(known - piece.offset, 0) :]
        if not new:
            return
        if piece.offset > known:
            self._emit(rank, OMISSION)
        self._emit(rank, new)
        self._offsets[rank] = piece.offset + len(piece.data)
