"""Awaits the concurrent work of one step of a formation, and reports the first to fail."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from kubecollective_worker.coordinator import diagnosis
from kubecollective_worker.coordinator.actor_runtime import ActorCallError
from kubecollective_worker.coordinator.diagnosis import StepError

T = TypeVar("T")


class StepFailed(Exception):
    """A step of a formation failed, or timed out."""

    def __init__(self, error: StepError) -> None:
        super().__init__(error.message)
        self.error = error


async def first_of(*work: Awaitable[object]) -> None:
    """Return or raise as the first to end does, and cancel the others."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
            task.add_done_callback(discard)


def discard(future: asyncio.Future[Any]) -> None:
    """Keep asyncio from logging an error that nobody needs."""
    if not future.cancelled():
        future.exception()


async def gather_by_rank(
    work: Mapping[int, Awaitable[T]],
    seconds: float | None = None,
    describe: Callable[[int, BaseException, str], StepError] = diagnosis.step_error,
) -> list[T]:
    """Await each rank's work, and return the results. An error or timeout raises `StepFailed`."""
    tasks = {rank: asyncio.ensure_future(awaitable) for rank, awaitable in work.items()}
    try:
        await asyncio.wait(tasks.values(), timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
        errors = [(r, task.exception()) for r, task in tasks.items() if task.done()]
        for rank, error in errors:
            if error:
                cause = error.cause if isinstance(error, ActorCallError) else error
                raise StepFailed(describe(rank, cause, str(error)))
        if late := [rank for rank, task in tasks.items() if not task.done()]:
            assert seconds is not None
            raise StepFailed(diagnosis.step_timeout(late, seconds))
        return [task.result() for task in tasks.values()]
    finally:
        for task in tasks.values():
            task.cancel()
