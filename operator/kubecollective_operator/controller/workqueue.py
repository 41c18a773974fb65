"""Runs the reconciles: one at a time for each group, and one for any number of waiting events.

News goes before routine, so a thousand groups that are only being checked do not hold up a new one.
No group can keep the operator to itself, whether it fails, is huge, or never stops changing.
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

_LONGEST_BACKOFF = 30.0
#: After a reconcile, the same group rests for as long as that took, up to this.
_LONGEST_REST = 1.0
#: While news waits, routine gets one turn in so many.
_ROUTINE_SHARE = 16


class Key(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


#: Reconciles a group, and returns when to do so again, or None if the group is gone.
Reconcile = Callable[[Key], Awaitable[float | None]]


@dataclass
class _Record:
    #: It is being reconciled, or rests after that.
    busy: bool = False
    #: What came meanwhile: None for nothing, or else whether it was urgent.
    called: bool | None = None
    timer: asyncio.TimerHandle | None = None
    failures: int = 0
    pace: RateLimiter = field(default_factory=lambda: RateLimiter(burst=30, per_second=5))


class WorkQueue:
    def __init__(self) -> None:
        self._records: dict[Key, _Record] = {}
        self._urgent: dict[Key, None] = {}  # ordered sets
        self._routine: dict[Key, None] = {}
        self._due = asyncio.Semaphore(0)
        self._turns = 0
        self._open = True

    def __len__(self) -> int:
        return len(self._urgent) + len(self._routine)

    def add(self, key: Key, urgent: bool = True) -> None:
        record = self._records.get(key) or self._records.setdefault(key, _Record())
        if record.busy:
            record.called = record.called or urgent
        elif key not in self._urgent and key not in self._routine:
            (self._urgent if urgent else self._routine)[key] = None
            self._due.release()
        elif urgent:
            self._routine.pop(key, None)
            self._urgent[key] = None

    async def run(self, reconcile: Reconcile, workers: int) -> None:
        """Work until cancelled."""
        await until_one_ends((self._work(reconcile) for _ in range(workers)), self._close)

    def _close(self) -> None:
        """A cancellation alone is not enough: it is lost if a request fails at the same moment."""
        self._open = False

    async def _work(self, reconcile: Reconcile) -> None:
        loop = asyncio.get_running_loop()
        while self._open:
            await self._due.acquire()
            key = self._take()
            record = self._records[key]
            record.busy = True
            if record.timer:
                record.timer.cancel()
            start = time.monotonic()
            with logs.about(*key):
                again = await self._attempt(reconcile, key, record)
            took = time.monotonic() - start
            metrics.RECONCILE_SECONDS.observe(took)
            record.timer = None if again is None else loop.call_later(again, self.add, key, False)
            loop.call_later(max(min(took, _LONGEST_REST), record.pace.delay()), self._release, key)

    def _take(self) -> Key:
        self._turns += 1
        routines_turn = self._routine and self._turns % _ROUTINE_SHARE == 0
        line = self._routine if routines_turn or not self._urgent else self._urgent
        key = next(iter(line))
        del line[key]
        return key

    def _release(self, key: Key) -> None:
        record = self._records[key]
        called, record.called, record.busy = record.called, None, False
        if called is not None:
            self.add(key, called)
        elif record.timer is None:
            del self._records[key]

    async def _attempt(self, reconcile: Reconcile, key: Key, record: _Record) -> float | None:
        try:
            again = await reconcile(key)
        except (api_server.ApiUnavailable, api_server.ApiStatusError, NotLeader) as error:
            cause = type(error).__name__
            _log.warning("Cannot reconcile: %s", error)
        except Exception:
            cause = "Unexpected"
            _log.exception("Cannot reconcile")
        else:
            record.failures = 0
            return again
        metrics.RECONCILE_ERRORS.labels(cause).inc()
        record.failures += 1
        backoff = min(_LONGEST_BACKOFF, 0.25 * 2.0 ** min(record.failures, 10))
        return backoff * random.uniform(0.5, 1)
