"""Tells each epoch when a rank of the group last waited at a debugger's prompt.

All roles are told, because their ranks may wait for that one over a link.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from typing import NoReturn

from kubecollective_worker.coordinator.role_runner import RoleRunner

_LOOK_SECONDS = 0.5


def waiting(roles: Iterable[RoleRunner]) -> list[tuple[str, int]]:
    """The role and the number of each rank that waits at a prompt."""
    return [
        (role.name, rank)
        for role in roles
        if (epoch := role.epoch) and not epoch.ending.done()
        for heartbeat in epoch.heartbeats()
        for rank in heartbeat.at_prompt
    ]


async def watch(roles: Callable[[], Iterable[RoleRunner]]) -> NoReturn:
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        if waiting(roles()):
            for role in roles():
                if role.epoch:
                    role.epoch.prompt_until = asyncio.get_running_loop().time() + _LOOK_SECONDS
