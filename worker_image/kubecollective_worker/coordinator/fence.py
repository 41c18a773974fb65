"""Proves that a pod's ranks have stopped: its agent says so, or their lease has run out."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from kubecollective_worker.contracts.heartbeat import Heartbeat
from kubecollective_worker.contracts.lease import Lease
from kubecollective_worker.coordinator.node_cache import POLL_SECONDS

#: For processes to die from SIGKILL, and for two clocks that run at different rates.
MARGIN_SECONDS = 2.0


class Fence:
    def __init__(self, last_epoch: int, lease_end: float) -> None:
        """The arguments say what an earlier coordinator may have left running in the pod."""
        #: The last epoch in which the pod had ranks.
        self.last_epoch = last_epoch
        self._stopped_epoch = 0
        self._lease_end = lease_end

    @property
    def has_stopped(self) -> bool:
        return self._stopped_epoch >= self.last_epoch

    def grant(self, heartbeat: Heartbeat, terms: Lease) -> Lease:
        """The lease in answer to a heartbeat that has just arrived."""
        self._lease_end = max(self._lease_end, asyncio.get_running_loop().time() + terms.kill_at)
        return terms.from_time(heartbeat.clock)

    def agent_died(self) -> None:
        """A job dies with its agent, so its lease is over."""
        self._lease_end = min(self._lease_end, asyncio.get_running_loop().time())

    async def wait(self, stop: Callable[[int], Awaitable[bool]]) -> None:
        """Return once no rank runs. `stop` asks the agent, and returns whether it has confirmed."""
        epoch, clock = self.last_epoch, asyncio.get_running_loop().time
        asking: asyncio.Future[bool] | None = None
        try:
            while self._stopped_epoch < epoch and clock() < self._lease_end + MARGIN_SECONDS:
                asking = asking or asyncio.ensure_future(stop(epoch))
                await asyncio.wait([asking], timeout=POLL_SECONDS)
                if asking.done():
                    if asking.result():
                        break
                    asking = None
                    await asyncio.sleep(POLL_SECONDS)
        finally:
            if asking:
                asking.cancel()
        self._stopped_epoch = max(self._stopped_epoch, epoch)
