"""What a client raises. A call that runs out of time raises the built-in `TimeoutError`."""

from __future__ import annotations


class Error(Exception):
    """The base of this package's errors."""


class RankError(Error):
    """A call failed on a rank. `__cause__` is the rank's own exception, if it can be rebuilt."""

    def __init__(self, message: str, rank: int | None = None, traceback: str = "") -> None:
        super().__init__(message, rank, traceback)
        self.message = message
        #: The rank that failed first. None if no single rank is to blame.
        self.rank = rank
        #: As the rank would have printed it. For a rank that did not raise, the end of its log.
        self.traceback = traceback

    def __str__(self) -> str:
        return f"{self.message}\n\n{self.traceback}".rstrip()


class GroupReformed(Error):
    """Ranks lost their process, and with it `ctx.state` and the actor instance.

    Each client is told once. Its next call runs on what is left.
    """


class GroupUnavailable(Error):
    """The group is gone, has failed, cannot be reached, or does not take calls."""


class CallRefused(Error, ValueError):
    """The call was not run: it is over a limit, names no rank, or needs another Python."""
