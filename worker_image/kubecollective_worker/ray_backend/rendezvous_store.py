"""A Ray actor that replaces the c10d store while a `ray.util.collective` group forms.

It dies with rank 0, so it is never stale. It has a module to itself so that it imports no torch.
"""

import asyncio
import collections
from typing import Any


class RendezvousStore:
    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._steps: dict[str, tuple[dict[int, Any], asyncio.Event]] = {}
        self._values: dict[str, asyncio.Future[bytes]] = collections.defaultdict(asyncio.Future)

    async def exchange(self, step: str, rank: int, value: Any) -> list[Any]:
        """Publish a rank's value for `step`, and return all ranks' values once all are in."""
        values, complete = self._steps.setdefault(step, ({}, asyncio.Event()))
        values[rank] = value
        if len(values) == self._world_size:
            complete.set()
        await complete.wait()
        return [values[each] for each in range(self._world_size)]

    async def put(self, key: str, value: bytes) -> None:
        self._values[key].set_result(value)

    async def get(self, key: str) -> bytes:
        """Wait for the key's value."""
        return await self._values[key]
