"""The `ctx` that a function gets on each rank."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kubecollective_worker.seat import Seat

if TYPE_CHECKING:
    import torch


@dataclass(eq=False)
class Context:
    """One object for the life of a rank's process, so a reference to it never goes stale."""

    seat: Seat
    device: torch.device
    #: Outlives calls and clients. A client is told by `GroupReformed` when it has been lost.
    state: dict[Any, Any] = field(default_factory=dict, repr=False)
    #: The instance of the role's `actor` class, if it has one.
    actor: Any = field(default=None, repr=False)

    @property
    def rank(self) -> int:
        return self.seat.rank

    @property
    def world_size(self) -> int:
        return self.seat.world_size

    @property
    def local_rank(self) -> int:
        """The rank's place within its pod."""
        return self.seat.local_rank

    @property
    def role(self) -> str:
        return self.seat.role

    @property
    def epoch(self) -> int:
        return self.seat.epoch
