"""The errors that pass between the ranks, the agents and the coordinator."""

from __future__ import annotations


class FormationError(Exception):
    """A rank failed a step of a formation, or its GPU failed. The status shows `reason`."""

    def __init__(self, reason: str, message: str, details: str = "") -> None:
        super().__init__(reason, message, details)
        self.reason, self.message, self.details = reason, message, details

    def __str__(self) -> str:
        return self.message


class RoleUnavailable(Exception):
    """The role takes no calls, and waiting will not change that. The message says why."""


class Interrupted(BaseException):
    """Raised in a rank's work thread to end a call. `except Exception` does not swallow it."""


class LostProcessGroup(RuntimeError):
    """An operation was refused, because its process group is of an epoch that is over."""


class LostLink(RuntimeError):
    """An operation was refused, because its link has ended since the process group was taken."""


class LeftoverThread(RuntimeError):
    """An operation of a thread that has outlived its call was refused."""

    ADVICE = (
        "Join the thread within its call, hand the work to a ThreadPoolExecutor in each call, or "
        "give the thread a dist.new_group() of its own"
    )


class ResultTooLarge(ValueError):
    """A call's result is larger than the limit, on one rank alone."""
