"""The `ctx` that a function gets on each rank."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kubecollective_worker.contracts.ranks import RankInfo, Rendezvous

if TYPE_CHECKING:
    import torch

#: Finds a link's process group and rendezvous by its name.
LinkFinder = Callable[[str], tuple[Any, Rendezvous]]


def no_links(name: str) -> tuple[Any, Rendezvous]:
    raise LookupError(f"there is no link named {name!r}: only a CollectiveGroup's roles have links")


@dataclass(eq=False)
class Context:
    """What a function gets as `ctx`: its rank, device, process group and state.

    There is one for the life of a rank's process, so a reference to it never goes stale.
    """

    #: The name is public, so it stays, though the rest of the code says `info`.
    seat: RankInfo
    device: torch.device
    #: Outlives calls and clients. A client is told by `GroupReformed` when it has been lost.
    state: dict[Any, Any] = field(default_factory=dict, repr=False)
    #: The instance of the role's `actor` class, if it has one.
    actor: Any = field(default=None, repr=False)
    _group: Any = field(default=None, repr=False)
    _find_link: LinkFinder = field(default=no_links, repr=False)
    #: Whether all ranks have kept their processes and their process groups from the last epoch.
    groups_kept: bool = field(default=False, repr=False)

    @property
    def group(self) -> Any:
        """The role's process group in this epoch. Unless the role opts out, torch's default one."""
        return self._group

    @property
    def devices(self) -> list[torch.device]:
        """All the rank's own GPUs, of which `device` is the first, or else the CPU."""
        if self.device.index is None:
            return [self.device]
        return [type(self.device)(self.device.type, index) for index in self.seat.gpus]

    def link(self, name: str) -> Any:
        """A link's process group. Ask for it at each use: it is new whenever the link re-forms."""
        return self._find_link(name)[0]

    def rendezvous(self, name: str) -> Rendezvous:
        """A fresh address at which a link's members can build a communicator of their own."""
        return self._find_link(name)[1]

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
