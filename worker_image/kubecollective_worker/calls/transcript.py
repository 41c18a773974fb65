"""Joins overlapping pieces of the ranks' output into one stream for each, without repeats."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from kubecollective_worker.calls.contract import Printed


def omission(size: int) -> bytes:
    return f"\n[{size} bytes of output are left out here; see kubectl collective logs]\n".encode()


class Transcript:
    def __init__(self, emit: Callable[[int, bytes], None]) -> None:
        self._emit = emit
        self._offsets: dict[int, int] = {}

    def offsets(self, ranks: Iterable[int]) -> dict[int, int]:
        """Where to read on from."""
        return {rank: self._offsets.get(rank, 0) for rank in ranks}

    def leaves_gap(self, rank: int, piece: Printed) -> bool:
        return piece.offset > self._offsets.get(rank, 0)

    def add(self, rank: int, piece: Printed) -> None:
        known = self._offsets.get(rank, 0)
        end = piece.offset + len(piece.data)
        if end <= known:
            return
        if piece.offset > known:
            self._emit(rank, omission(piece.offset - known))
        self._emit(rank, piece.data[max(known - piece.offset, 0) :])
        self._offsets[rank] = end
