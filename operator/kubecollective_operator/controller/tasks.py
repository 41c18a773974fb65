"""Runs several asyncio tasks, and cancels them all when one of them ends."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable


async def until_one_ends(
    awaitables: Iterable[Awaitable[object]], before_cancelling: Callable[[], None] = lambda: None
) -> None:
    """Wait for the first to end, and cancel the others. Raises the first one's exception."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        for ended in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
            ended.result()
    finally:
        before_cancelling()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
