"""Deadlines for the waits that are no collective: creating a process group, and building an actor.

Both count from when one rank is ahead of another, so ranks that are all slow alike are left alone.
Each function runs until it is cancelled, or returns the error for a deadline that has passed.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any

from kubecollective_worker.contracts.heartbeat import RankStack
from kubecollective_worker.coordinator import diagnosis, hangs
from kubecollective_worker.coordinator.diagnosis import StepError

#: The least time that actors get while none is ready, since loading a model can take long.
ALL_ACTORS_SECONDS = 3600.0
_POLL_SECONDS = 1.0

Stacks = Callable[[], Awaitable[Sequence[RankStack]]]


async def for_joins(
    longest_wait: Callable[[], float], limit: Callable[[], float], stacks: Stacks
) -> StepError:
    """Ranks have waited `limit` seconds for one that does not come to create a process group."""
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        if longest_wait() >= (seconds := limit()):
            if found := hangs.missing_from_join(await stacks(), seconds):
                join, missing = found
                return diagnosis.hang(f"{join.call} has waited for {seconds:g} s", missing)
            await asyncio.sleep(seconds)  # All have come, and connecting is slow.


async def for_actors(
    entering: Mapping[int, asyncio.Future[Any]],
    building: Collection[int],
    awaiting_links: Callable[[], Collection[int]],
    limit: Callable[[], float],
    stacks: Stacks,
) -> StepError:
    """Some ranks' actors are not ready, `limit` seconds after the latest that is.

    If some ranks are `building` a new actor, the others are soon done, and set no pace for them.
    A rank may wait for its link, so the time does not run while a late one's is yet to form.
    """
    clock = asyncio.get_running_loop().time
    late, since, paced = set(entering), clock(), False
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        ready = {rank for rank in late if entering[rank].done()}
        late -= ready
        if ready.intersection(building or ready):
            since, paced = clock(), True
        if not late.isdisjoint(awaiting_links()):
            since = clock()
        seconds = limit() if paced else max(limit(), ALL_ACTORS_SECONDS)
        if late and clock() - since >= seconds:
            found = [stack for stack in await stacks() if stack.rank in late]
            return diagnosis.late_actors(sorted(late), found, seconds, paced)
