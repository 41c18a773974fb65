"""The interface that a role implements so that a `Sequencer` can run calls on it.

The sequencer knows nothing of pods or recovery, so the same one serves a group's coordinator and
a group of actors on a plain Ray cluster.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from kubecollective_worker.contracts.calls import Keeping, OutputChunk, RankOutcome
from kubecollective_worker.contracts.protocol import FailureReport

#: Takes the outcomes of some ranks, in order of arrival. None is for a rank that has failed.
Deliver = Callable[[Mapping[int, RankOutcome | None]], None]


@dataclass(frozen=True)
class Formation:
    """An epoch whose communicator has been formed and verified."""

    epoch: int
    world_size: int
    #: The first epoch of the current rank processes. Earlier state is partly or wholly lost.
    state_epoch: int
    #: Why the role last formed again, as a clause with no full stop. Empty in its first epoch.
    cause: str = ""
    #: Why processes were replaced for `state_epoch`, in the same form.
    state_cause: str = ""
    keeping: Keeping = field(default_factory=Keeping)


@dataclass(frozen=True)
class EpochEnd:
    """Why an epoch is over."""

    #: None after `reset`, `abandon` or teardown.
    failure: FailureReport | None
    #: Whether some rank is certain to lose its process, and so its state.
    state_lost: bool
    #: Why, if nothing failed, as a clause with no full stop.
    cause: str = ""
    #: Whether the ranks will try to keep their process groups. The next `Formation` has the result.
    may_keep_groups: bool = False


class Ranks(Protocol):
    """The ranks of one role. Every method that names an epoch ignores an epoch that is over."""

    async def formed(self) -> Formation:
        """Wait until the role is ready, or raise `RoleUnavailable`."""

    def execute(
        self, epoch: int, ranks: Sequence[int], request: Any, deliver: Deliver
    ) -> Sequence[asyncio.Future[Any]]:
        """Send a request to these ranks' executors now, and deliver each one's outcome once.

        Cancelling the returned futures ends the wait for the outcomes, and not the ranks' work.
        """

    async def printed(
        self, epoch: int, offsets: Mapping[int, int | None]
    ) -> Mapping[int, OutputChunk]:
        """Read each rank's output for the latest call, from its offset (None: from the start)."""

    async def collectives_begun(self, epoch: int, rank: int) -> Mapping[str, int]:
        """Ask a rank that is still in its call, even a blocked one, for `Tally.collectives`.

        The answer has each process group that the call has used. It may raise, or never come.
        """

    def ended(self, epoch: int) -> Awaitable[EpochEnd]:
        """Wait until the epoch is over. Cancelling the wait is safe."""

    def interrupt(self, epoch: int) -> None:
        """Raise `Interrupted` in the running call. This also ends the role's links.

        A rank inside one of the role's own collectives stays blocked.
        """

    def abandon(self, epoch: int, cause: str = "") -> None:
        """End the epoch, unblock its ranks and form again. Not counted toward `maxRestarts`.

        `cause` comes back in `EpochEnd` and `Formation`.
        """
