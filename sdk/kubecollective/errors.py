"""The exceptions that a client raises. A call that times out raises the built-in `TimeoutError`."""

from __future__ import annotations


class Error(Exception):
    """The base class of this package's exceptions."""


class RankError(Error):
    """A call failed on a rank. `__cause__` is the rank's own exception, if it can be unpickled."""

    def __init__(self, message: str, rank: int | None = None, traceback: str = "") -> None:
        super().__init__(message, rank, traceback)
        self.message = message
        #: The rank that failed first. None if no single rank caused the failure.
        self.rank = rank
        #: The traceback as the rank would print it. If the rank did not raise, its log tail.
        self.traceback = traceback

    def __str__(self) -> str:
        return f"{self.message}\n\n{self.traceback}".rstrip()


class GroupReformed(Error):
    """Rank processes were restarted, so their `ctx.state` and actor instances are lost.

    Each client gets this once. Its next call runs normally, without that state.
    """


class GroupUnavailable(Error):
    """The group is gone, has failed, cannot be reached, or does not take calls."""


class InstallFailed(Error):
    """`install` has changed no pod. The message ends with the installer's own words."""


class CallRefused(Error, ValueError):
    """The call was not run: it exceeds a limit, its rank does not exist, or it needs
    bytecode, and the group has another version of Python."""
