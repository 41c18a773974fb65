"""What the call sequencer needs from a role, and what a rank answers it.

The sequencer knows nothing of pods or recovery, so the same one serves a group's coordinator and
a group of actors on a plain Ray cluster.
"""

from __future__ import annotations

from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from kubecollective_worker.protocol import Failure


class Unavailable(Exception):
    """The role takes no calls, and waiting will not change that. The message says why."""


class Interrupted(BaseException):
    """Raised in a rank's work thread to end a call. `except Exception` does not swallow it."""


@dataclass(frozen=True)
class Formation:
    """A verified communicator."""

    epoch: int
    world_size: int
    #: The first epoch of the present rank processes. State from before it is partly or all lost.
    state_epoch: int


@dataclass(frozen=True)
class Ending:
    """Why an epoch is over."""

    #: None after `reset`, `abandon` or teardown.
    failure: Failure | None
    #: Whether some rank is certain to lose its process, and so its state.
    state_lost: bool


@dataclass(frozen=True)
class Printed:
    """A piece of one rank's output. Pieces may overlap: `offset` counts from the call's start."""

    offset: int = 0
    data: bytes = b""


@dataclass(frozen=True)
class Outcome:
    """How a call ended on one rank."""

    #: What the rank's executor returned. None if the call was refused or interrupted around it.
    reply: Any
    #: The end of what the call printed.
    printed: Printed = Printed()
    #: The operations that the call entered, by process group. Groups that it left alone are absent.
    entered: Mapping[str, int] = field(default_factory=dict)
    #: Whether the call took a link to another role.
    linked: bool = False
    #: The groups of `entered` in which an operation may still be under way.
    unfinished: frozenset[str] = frozenset()
    #: False if the rank cannot tell which those are, because nothing counts its collectives.
    counted: bool = True
    #: The function has ended, but not the work that it queued on the GPU. See `Request.resume`.
    gpu_busy: bool = False


class Ranks(Protocol):
    """The ranks of one role. Every method that names an epoch ignores an epoch that is over."""

    async def formed(self) -> Formation:
        """Wait until the role is ready, or raise `Unavailable`."""

    def execute(self, epoch: int, rank: int, request: Any) -> Awaitable[Outcome]:
        """Send a request to one rank's executor now. Awaiting it raises if the rank fails."""

    async def printed(self, epoch: int, offsets: Mapping[int, int | None]) -> Mapping[int, Printed]:
        """Read the output of the latest call, by rank, from an offset or from its start."""

    def ended(self, epoch: int) -> Awaitable[Ending]:
        """Wait until the epoch is over. The wait may be cancelled."""

    def interrupt(self, epoch: int) -> None:
        """Raise `Interrupted` in the running call. This also ends the role's links.

        A rank inside one of the role's own collectives stays blocked.
        """

    def abandon(self, epoch: int) -> None:
        """Free the blocked ranks and form again, at no cost to the restart budget."""
