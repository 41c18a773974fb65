"""The agent's side of snapshots: it hosts the pod's store, and lets loops take a last snapshot."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from kubecollective_worker.contracts.snapshots import STOP_ORDER_SECONDS, Stop, StoreSettings
from kubecollective_worker.host import loop_notes
from kubecollective_worker.snapshot_store.server import Store

#: The share of a job's stop time after which it gets SIGTERM, even if it is still saving.
_SAVING_SHARE = 0.9
_POLL_SECONDS = 0.05

_log = logging.getLogger(__name__)


class PodSnapshots:
    def __init__(self, host: str) -> None:
        self.store = Store(host)
        self._settings: StoreSettings | None = None
        #: The store may be busy with gigabytes, which the heartbeats must not wait for.
        self._in_order = ThreadPoolExecutor(1)

    def configure(self, settings: StoreSettings) -> asyncio.Future[None]:
        self._settings = settings
        return asyncio.wrap_future(self._in_order.submit(self.store.configure, settings))

    def delays_sigterm(self, running: Collection[int], waited: float, stop_seconds: float) -> bool:
        """In a planned stop: ask the ranks' loops to save, and say whether any is still at it."""
        looping = list(filter(loop_notes.is_running, running))
        if not (settings := self._settings) or waited >= _SAVING_SHARE * stop_seconds:
            return False
        if not (stop := settings.stop):
            if waited < STOP_ORDER_SECONDS:
                return bool(looping)
            # The head is going too, as when a queue preempts the group.
            self.configure(replace(settings, stop=(stop := Stop.CHECKPOINT)))
        if stop is Stop.TOO_LATE:
            return False
        asked = looping if stop is Stop.SNAPSHOT else list(filter(loop_notes.saves, looping))
        for rank in asked:
            loop_notes.ask_to_stop(rank)
        return bool(asked)

    async def hand_over(self) -> None:
        """Call it when the pod's ranks have stopped."""
        if self._settings and self._settings.successors:
            await self.configure(self._settings)
            for error in await asyncio.to_thread(self.store.hand_over):
                _log.warning("A part of a snapshot leaves with this pod: %s", error)

    async def before_shutdown(self) -> None:
        """The coordinator may be just learning that the pod leaves."""
        deadline = time.monotonic() + STOP_ORDER_SECONDS
        has_parts = await asyncio.to_thread(self.store.memory.parts)
        while has_parts and (settings := self._settings) and time.monotonic() < deadline:
            if settings.successors or settings.stop is Stop.CHECKPOINT:
                break
            await asyncio.sleep(_POLL_SECONDS)
        await self.hand_over()
