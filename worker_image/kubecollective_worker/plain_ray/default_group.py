"""Shares torch's one default process group among the groups that an actor is in."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


class DefaultGroup:
    """The first group to claim it owns it. The others take its place during their own calls."""

    def __init__(self) -> None:
        self.owner: object | None = None
        self.lock = threading.RLock()

    def claim(self, member: object) -> None:
        """Make `member` the owner, unless there is one or the user has initialized the group."""
        with self.lock:
            if self.owner is None and not dist.is_initialized():
                self.owner = member

    def release(self, member: object) -> None:
        if self.owner is member:
            self.owner = None

    @contextlib.contextmanager
    def replaced_by(self, group: Any) -> Iterator[None]:
        """Make `group` the default one in this block, unless the default one is the user's own.

        Without this, a plain `dist.all_reduce` in one group's call would run on another group.
        """
        with self.lock:
            previous = dist.group.WORLD
            users_own = previous is not None and self.owner is None
            c10d._update_default_pg(previous if users_own else group)
            try:
                yield
            finally:
                c10d._update_default_pg(previous)
