"""The agent's side of snapshots: it hosts the pod's store, and lets loops take a last snapshot."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Collection
from dataclasses import replace

from kubecollective_worker.contracts.snapshots import STOP_ORDER_SECONDS, Stop, StoreSettings
from kubecollective_worker.host import loop_notes
from kubecollective_worker.snapshot_store.server import Store

#: The share of a job's stop time after which it gets SIGTERM, even if it is still saving.
_SAVING_SHARE = 0.9


class PodSnapshots:
    def __init__(self, host: str) -> None:
        self.store = Store(host)
        self._has_stop_order = asyncio.Event()
        self._handing_over: list[asyncio.Future[None]] = []

    async def configure(self, settings: StoreSettings, running: Collection[int]) -> None:
        """Returns once a pod that leaves has handed its parts over. `running` are a job's ranks."""
        self.store.configure(settings)
        if not settings.stop:
            self._has_stop_order.clear()
            return
        self._has_stop_order.set()
        takes_last = settings.stop is not Stop.TOO_LATE and any(map(loop_notes.is_running, running))
        if settings.stop is not Stop.STAYS and settings.targets and not takes_last:
            self._handing_over.append(asyncio.create_task(asyncio.to_thread(self.store.hand_over)))
            await self.until_handed_over()

    def delays_sigterm(self, running: Collection[int], waited: float, stop_seconds: float) -> bool:
        """In a planned stop: ask the ranks' loops to save, and say whether any is still at it."""
        looping = list(filter(loop_notes.is_running, running))
        if not (settings := self.store.settings) or waited >= _SAVING_SHARE * stop_seconds:
            return False
        if not settings.stop:
            if waited < STOP_ORDER_SECONDS:
                return bool(looping)
            # The head is going too, as when a queue preempts the group.
            self.store.configure(settings := replace(settings, stop=Stop.LEAVES, targets=()))
        if settings.stop is Stop.TOO_LATE:
            return False
        asked = looping if settings.outlives_stop else list(filter(loop_notes.saves, looping))
        for rank in asked:
            loop_notes.ask_to_stop(rank)
        return bool(asked)

    async def before_shutdown(self) -> None:
        settings = self.store.settings
        if settings and not settings.stop and self.store.memory.parts():
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._has_stop_order.wait(), STOP_ORDER_SECONDS)
        await self.until_handed_over()

    async def until_handed_over(self) -> None:
        if self._handing_over:
            await asyncio.wait(self._handing_over)
        self._handing_over = [task for task in self._handing_over if not task.done()]
