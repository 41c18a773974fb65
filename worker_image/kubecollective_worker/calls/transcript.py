"""Joins overlapping pieces of the ranks' output into one stream for each, without repeats."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from kubecollective_worker.calls.contract import Printed
from kubecollective_worker.calls.limits import MIB

#: Stands where a rank printed faster than its output could be passed on.
OMISSION = b"\n[some output is left out here; see kubectl collective logs]\n"
#: A rank keeps no more than this, so a first piece of this size has lost its beginning.
_FULL_PIECE = MIB


class Transcript:
    def __init__(self, emit: Callable[[int, bytes], None]) -> None:
        self._emit = emit
        self._offsets: dict[int, int] = {}

    def offsets(self, ranks: Iterable[int]) -> dict[int, int | None]:
        """Where to read on from. None is the start of the call."""
        return {rank: self._offsets.get(rank) for rank in ranks}

    def add(self, rank: int, piece: Printed) -> None:
        known = self._offsets.get(rank, piece.offset)
        new = piece.data[max(known - piece.offset, 0) :]
        if not new:
            return
        if piece.offset > known or (rank not in self._offsets and len(new) >= _FULL_PIECE):
            self._emit(rank, OMISSION)
        self._emit(rank, new)
        self._offsets[rank] = piece.offset + len(piece.data)
