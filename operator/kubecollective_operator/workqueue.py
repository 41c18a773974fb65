"""Runs the reconciles: one at a time for each group, and one for any number of waiting events."""

from __future__ import annotations

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable
from typing import NamedTuple

_log = logging.getLogger(__name__)

_LONGEST_BACKOFF = 30.0
#: After a reconcile that took one second, the same group waits this long for its next one. A huge
#: group with busy pods can then not keep the operator to itself.
_REST_FACTOR = 1.0


class Key(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


#: Reconciles a group, and returns when to do so again, or None if the group is gone.
Reconcile = Callable[[Key], Awaitable[float | None]]


class WorkQueue:
    def __init__(self) -> None:
        self._due: asyncio.Queue[Key] = asyncio.Queue()
        self._waiting: set[Key] = set()
        self._busy: set[Key] = set()
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._failures: dict[Key, int] = {}

    def add(self, key: Key) -> None:
        if key not in self._waiting:
            self._waiting.add(key)
            if key not in self._busy:
                self._due.put_nowait(key)

    async def work(self, reconcile: Reconcile) -> None:
        loop = asyncio.get_running_loop()
        while True:
            key = await self._due.get()
            self._waiting.discard(key)
            self._busy.add(key)
            if timer := self._timers.pop(key, None):
                timer.cancel()
            start = loop.time()
            again = await self._attempt(reconcile, key)
            if again is not None:
                self._timers[key] = loop.call_later(again, self.add, key)
            loop.call_later(min(1.0, (loop.time() - start) * _REST_FACTOR), self._release, key)

    def _release(self, key: Key) -> None:
        self._busy.discard(key)
        if key in self._waiting:
            self._due.put_nowait(key)

    async def _attempt(self, reconcile: Reconcile, key: Key) -> float | None:
        try:
            again = await reconcile(key)
        except Exception:
            failures = self._failures[key] = self._failures.get(key, 0) + 1
            _log.exception("Cannot reconcile %s", key, extra={"group": str(key)})
            return min(_LONGEST_BACKOFF, 0.25 * 2.0 ** min(failures, 10)) * random.uniform(0.5, 1)
        self._failures.pop(key, None)
        return again
