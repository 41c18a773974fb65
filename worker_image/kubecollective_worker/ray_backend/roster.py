"""Who is still in a group, and whether a rank that waits should go on waiting.

That a rank has left is no error in itself: it may have finished the last collective a moment
before its peers. So each departure carries how many collectives the rank had completed, and fails
only later ones.
"""

import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

POLL_SECONDS = 0.02  # how often a blocked rank looks at the roster
_GRACE_SECONDS = 2.0  # to finish the current collective, when a lost pod's count is unknown


class Departure(NamedTuple):
    completed: int | None  # None when the rank's whole pod went silent
    how: str  # completes "rank 3 ..."
    orderly: bool = False


class Roster:
    def __init__(self, rank: int, timeout: float) -> None:
        self.rank = rank
        self.timeout = timeout
        self.entered = 0
        self.completed = 0
        self.broken: str | None = None  # why this rank can no longer use the group
        self.departed: dict[int, Departure] = {}
        self._noticed: dict[int, tuple[int, float]] = {}

    def record(self, rank: int, departure: Departure) -> None:
        if rank not in self.departed:
            self._noticed[rank] = (self.entered, time.monotonic())
            self.departed = {**self.departed, rank: departure}  # readers need no lock

    def gone(self, rank: int) -> RuntimeError:
        return RuntimeError(f"A peer is gone: rank {rank} {self.departed[rank].how}.")

    def check_usable(self) -> None:
        if self.broken:
            raise RuntimeError(self.broken)

    def check_collective(self) -> None:
        """Raise if the collective that this rank has entered can no longer complete."""
        self.check_usable()
        for rank, departure in self.departed.items():
            if departure.completed is None:
                entered, when = self._noticed[rank]
                missed = self.entered > entered or time.monotonic() > when + _GRACE_SECONDS
            else:
                missed = self.entered > departure.completed
            if missed:
                raise self.gone(rank)

    def wait(self, attempt: Callable[[], bool], awaited: Callable[[], str]) -> None:
        """Inside a collective, repeat an attempt that blocks for `POLL_SECONDS` until it works."""
        deadline = time.monotonic() + self.timeout
        while not attempt():
            self.check_collective()
            if time.monotonic() > deadline:
                raise RuntimeError(
                    f"The timeout of {self.timeout:g} s passed while rank {self.rank} waited in "
                    f"collective {self.entered} for {awaited()}."
                )


def name_ranks(ranks: Iterable[int]) -> str:
    """Say "rank 3" or "ranks 0-2, 5"."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    if len(runs) == 1 and runs[0][0] == runs[0][1]:
        return f"rank {runs[0][0]}"
    return "ranks " + ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in runs)
