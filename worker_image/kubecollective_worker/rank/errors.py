"""The error with which a rank refuses a step of a formation."""

from __future__ import annotations


class FormationError(Exception):
    """`reason` is the one that the group's status shows."""

    def __init__(self, reason: str, message: str, details: str = "") -> None:
        super().__init__(reason, message, details)
        self.reason, self.message, self.details = reason, message, details

    def __str__(self) -> str:
        return self.message
