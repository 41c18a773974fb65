"""The work queue: runs one reconcile at a time for each group, and merges waiting events.

Urgent items, which come from events, go before routine ones, which come from timers and lists. So
the resync of a thousand groups does not delay a new one. No group can monopolize the operator,
whether it fails, is huge, or never stops changing.
"""

from __future__ import annotations

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from kubecollective_operator.controller.election import NotLeader
from kubecollective_operator.controller.rate_limiter import RateLimiter
from kubecollective_operator.controller.tasks import until_one_ends
from kubecollective_operator.kube import api_server
from kubecollective_operator.telemetry import logs, metrics

_log = logging.getLogger(__name__)

_MAX_BACKOFF_SECONDS = 30.0
#: After a reconcile, the same group waits for as long as that took, up to this limit.
_MAX_COOLDOWN_SECONDS = 1.0
#: While urgent items wait, one reconcile in this many is still a routine one.
_ROUTINE_EVERY = 16
#: The errors that are not bugs, with their `cause` label in the metric of reconcile errors.
_ERROR_CAUSES: dict[type[Exception], str] = {
    api_server.ApiStatusError: "ApiError",
    api_server.ApiUnavailable: "Unavailable",
    NotLeader: "NotLeader",
}


class GroupKey(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


#: Reconciles a group. Returns the seconds until the next time, or None if the group is gone.
Reconcile = Callable[[GroupKey], Awaitable[float | None]]


@dataclass
class _QueueItem:
    #: The group is being reconciled, or is in the cooldown after that.
    busy: bool = False
    #: None unless the group was added while busy. Otherwise, whether that was urgent.
    readded_urgent: bool | None = None
    timer: asyncio.TimerHandle | None = None
    failures: int = 0
    rate_limiter: RateLimiter = field(default_factory=lambda: RateLimiter(burst=30, per_second=5))


class WorkQueue:
    def __init__(self) -> None:
        self._items: dict[GroupKey, _QueueItem] = {}
        self._urgent: dict[GroupKey, None] = {}  # ordered sets
        self._routine: dict[GroupKey, None] = {}
        self._available = asyncio.Semaphore(0)
        self._taken = 0
        self._open = True

    def __len__(self) -> int:
        return len(self._urgent) + len(self._routine)

    def add(self, key: GroupKey, urgent: bool = True) -> None:
        item = self._items.get(key) or self._items.setdefault(key, _QueueItem())
        if item.busy:
            item.readded_urgent = item.readded_urgent or urgent
        elif key not in self._urgent and key not in self._routine:
            (self._urgent if urgent else self._routine)[key] = None
            self._available.release()
        elif urgent:
            self._routine.pop(key, None)
            self._urgent[key] = None

    async def run(self, reconcile: Reconcile, workers: int) -> None:
        """Run `workers` reconciles at a time, until cancelled."""
        await until_one_ends((self._work(reconcile) for _ in range(workers)), self._close)

    def _close(self) -> None:
        """Stop the workers. Cancelling is not enough: a request that fails then can swallow it."""
        self._open = False

    async def _work(self, reconcile: Reconcile) -> None:
        loop = asyncio.get_running_loop()
        while self._open:
            await self._available.acquire()
            key = self._pop()
            item = self._items[key]
            item.busy = True
            if item.timer:
                item.timer.cancel()
            start = time.monotonic()
            with logs.for_group(*key):
                requeue_after = await self._reconcile_once(reconcile, key, item)
            took = time.monotonic() - start
            metrics.RECONCILE_SECONDS.observe(took)
            item.timer = (
                None
                if requeue_after is None
                else loop.call_later(requeue_after, self.add, key, False)
            )
            loop.call_later(
                max(min(took, _MAX_COOLDOWN_SECONDS), item.rate_limiter.delay()), self._release, key
            )

    def _pop(self) -> GroupKey:
        self._taken += 1
        take_routine = self._routine and self._taken % _ROUTINE_EVERY == 0
        keys = self._routine if take_routine or not self._urgent else self._urgent
        key = next(iter(keys))
        del keys[key]
        return key

    def _release(self, key: GroupKey) -> None:
        item = self._items[key]
        readded_urgent, item.readded_urgent, item.busy = item.readded_urgent, None, False
        if readded_urgent is not None:
            self.add(key, readded_urgent)
        elif item.timer is None:
            del self._items[key]

    async def _reconcile_once(
        self, reconcile: Reconcile, key: GroupKey, item: _QueueItem
    ) -> float | None:
        try:
            requeue_after = await reconcile(key)
        except tuple(_ERROR_CAUSES) as error:
            cause = _ERROR_CAUSES[type(error)]
            _log.warning("Cannot reconcile: %s", error)
        except Exception:
            cause = "Unexpected"
            _log.exception("Cannot reconcile")
        else:
            item.failures = 0
            return requeue_after
        metrics.RECONCILE_ERRORS.labels(cause).inc()
        item.failures += 1
        backoff = min(_MAX_BACKOFF_SECONDS, 0.25 * 2.0 ** min(item.failures, 10))
        return backoff * random.uniform(0.5, 1)
