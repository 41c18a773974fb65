"""Runs jobs that must live and die together."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable


async def until_one_ends(
    jobs: Iterable[Awaitable[object]], before_cancelling: Callable[[], None] = lambda: None
) -> None:
    """Return or raise as the first to end does, once the others have been stopped."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        for ended in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
            ended.result()
    finally:
        before_cancelling()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
