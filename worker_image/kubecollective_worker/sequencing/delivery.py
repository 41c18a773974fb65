"""Hands over each rank's outcome as it arrives, for a role that calls its ranks one by one."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Mapping
from functools import partial
from typing import Any

from kubecollective_worker.contracts.calls import RankOutcome
from kubecollective_worker.sequencing.interface import Deliver


def deliver_each(
    calls: Mapping[int, Awaitable[RankOutcome]], deliver: Deliver
) -> list[asyncio.Future[Any]]:
    """Deliver the outcome of each rank's call, or None if it raises."""

    def done(rank: int, call: asyncio.Future[RankOutcome]) -> None:
        deliver({rank: None if call.cancelled() or call.exception() else call.result()})

    futures: list[asyncio.Future[Any]] = [asyncio.ensure_future(call) for call in calls.values()]
    for rank, future in zip(calls, futures, strict=True):
        future.add_done_callback(partial(done, rank))
    return futures
