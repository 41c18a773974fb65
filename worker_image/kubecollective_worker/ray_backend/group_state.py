"""Tracks which ranks have exited a group, and decides when a blocked rank must stop waiting.

An exit is no error in itself: the rank may have finished the last collective a moment before its
peers. So each exit records how many collectives the rank had completed, and fails only later ones.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

POLL_SECONDS = 0.02  # how often a blocked rank checks for exits and timeouts
# Bytes and notices of exits take different ways between pods, so either may arrive first.
#: How long a rank's bytes may follow the notice of its exit.
_LATE_BYTES_SECONDS = 2.0
#: How long a rank whose connection has closed waits for the notice that says why.
LATE_NOTICE_SECONDS = 2.0


class PeerExit(NamedTuple):
    """How and when another rank left the group."""

    completed: int | None  # its count of collectives; None if its whole pod is unreachable
    reason: str  # completes the sentence "rank 3 ..."
    clean: bool = False  # it destroyed the group, and did not die or fail
    cause: str = ""  # the exit that made it fail, such as "rank 2 died"


class GroupState:
    """One rank's view of its group: its own counts of collectives, and its peers' exits."""

    def __init__(self, rank: int, timeout: float) -> None:
        self.rank = rank
        self.timeout = timeout
        self.entered = 0
        self.completed = 0
        self.broken: str | None = None  # why this rank can no longer use the group
        self.cause = ""  # the exit that failed this rank's collective, as in `PeerExit`
        self.exited: dict[int, PeerExit] = {}
        # For each exited rank: `entered`, and the time, when this rank learned of the exit.
        self._noticed: dict[int, tuple[int, float]] = {}

    def record_exit(self, rank: int, peer_exit: PeerExit) -> None:
        if rank not in self.exited:
            self._noticed[rank] = (self.entered, time.monotonic())
            self.exited = {**self.exited, rank: peer_exit}  # readers need no lock

    def peer_gone_error(self, rank: int) -> RuntimeError:
        return RuntimeError(f"A peer is gone: {self._describe_exit(rank)}.")

    def blame(self, rank: int) -> RuntimeError:
        """The error of a collective that fails because `rank` is gone. Peers learn the cause."""
        if rank in self.exited and self.exited[rank].completed is None:
            # Its whole pod is lost, as happens when the leader dies, and that is recorded first.
            rank = next(each for each, how in self.exited.items() if how.completed is None)
        self.cause = self._describe_exit(rank)
        return self.peer_gone_error(rank)

    def check_usable(self) -> None:
        if self.broken:
            raise RuntimeError(self.broken)

    def check_collective(self) -> None:
        """Raise if the collective that this rank has entered can no longer complete."""
        self.check_usable()
        for rank, peer_exit in self.exited.items():
            if peer_exit.completed is None:
                entered, when = self._noticed[rank]
                missed = self.entered > entered or time.monotonic() > when + _LATE_BYTES_SECONDS
            else:
                missed = self.entered > peer_exit.completed
            if missed:
                raise self.blame(rank)

    def gives_up_on(self, peer: int, disconnected_at: float | None) -> bool:
        """Whether the peer has both exited and disconnected, or did one of these a while ago."""
        now = time.monotonic()
        if peer in self.exited:
            return bool(disconnected_at) or now > self._noticed[peer][1] + _LATE_BYTES_SECONDS
        return disconnected_at is not None and now > disconnected_at + LATE_NOTICE_SECONDS

    def wait(self, attempt: Callable[[], bool], describe_awaited: Callable[[], str]) -> None:
        """Inside a collective, repeat `attempt` until it succeeds. Raise on an exit or a timeout.

        `attempt` should block for `POLL_SECONDS`.
        """
        deadline = time.monotonic() + self.timeout
        while not attempt():
            self.check_collective()
            if time.monotonic() > deadline:
                raise RuntimeError(
                    f"The timeout of {self.timeout:g} s passed while rank {self.rank} waited in "
                    f"collective {self.entered} for {describe_awaited()}."
                )

    def _describe_exit(self, rank: int) -> str:
        if (peer_exit := self.exited.get(rank)) is None:
            return f"rank {rank} closed its connection"
        return peer_exit.cause or f"rank {rank} {peer_exit.reason}"
