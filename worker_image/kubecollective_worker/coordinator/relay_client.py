"""The coordinator's end of one relay: it offers what a `Fanout` does, and notices a lost relay."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence

from kubecollective_worker.contracts.calls import OutputChunk
from kubecollective_worker.coordinator.actor_runtime import (
    ActorCallError,
    ActorRuntime,
    PodActors,
    RayNode,
    RelayHandle,
)
from kubecollective_worker.coordinator.diagnosis import StepError
from kubecollective_worker.coordinator.fanout import NumberedCall
from kubecollective_worker.coordinator.relay import Batch
from kubecollective_worker.host.critical_task import critical_task
from kubecollective_worker.sequencing.interface import Deliver

#: A relay that answers no ping for so long is lost. That includes the start of its process.
SILENT_SECONDS = 60

_log = logging.getLogger(__name__)


class RelayClient:
    """A relay that is lost between calls is replaced at the next. In a call, `on_lost` is told."""

    def __init__(
        self,
        runtime: ActorRuntime,
        node: RayNode,
        pods: Sequence[PodActors],
        batch_bytes: int,
        on_error: Callable[[StepError], None],
        on_lost: Callable[[], None],
    ) -> None:
        self._runtime, self._node = runtime, node
        self._pods, self._batch_bytes = pods, batch_bytes
        self._on_error, self._on_lost = on_error, on_lost
        #: How many ranks have been sent a call, and have not been heard from.
        self._running = 0
        self._relay: RelayHandle | None = None
        self._start()

    def execute(
        self, ranks: Sequence[int], call: NumberedCall, deliver: Deliver
    ) -> list[asyncio.Future[None]]:
        relay = self._relay or self._start()
        self._running = len(ranks)
        return [critical_task(self._follow(relay, relay.execute(ranks, call), deliver))]

    async def printed(self, offsets: Mapping[int, int | None]) -> dict[int, OutputChunk]:
        with contextlib.suppress(ActorCallError):
            if self._relay:
                return await self._relay.printed(offsets)
        return {}

    def interrupt(self, number: int) -> None:
        if self._relay:
            self._relay.interrupt(number)

    def stop(self) -> None:
        relay, self._relay = self._relay, None
        if relay:
            self._pinging.cancel()
            self._runtime.kill(relay)

    def _start(self) -> RelayHandle:
        self._relay = self._runtime.start_relay(self._node, self._pods, self._batch_bytes)
        self._pinging = critical_task(self._ping(self._relay))
        return self._relay

    async def _follow(self, relay: RelayHandle, first: Awaitable[Batch], deliver: Deliver) -> None:
        try:
            batch = await first
            while relay is self._relay:
                self._running -= len(batch.outcomes)
                for error in batch.errors:
                    self._on_error(error)
                deliver(batch.outcomes)
                if not self._running:
                    return
                batch = await relay.next_batch()
        except ActorCallError as error:
            self._lose(relay, str(error))

    async def _ping(self, relay: RelayHandle) -> None:
        try:
            while await _answers(relay.ping()):
                pass
        except ActorCallError as error:
            self._lose(relay, str(error))
        else:
            self._lose(relay, f"it did not answer for {SILENT_SECONDS} s")

    def _lose(self, relay: RelayHandle, why: str) -> None:
        if relay is self._relay:
            _log.warning("The relay at %s was lost: %s", self._node.host, why)
            self.stop()
            if self._running:
                self._on_lost()


async def _answers(ping: Awaitable[None]) -> bool:
    """The seconds are counted one by one, so that a coordinator that was held up loses no relay."""
    answer = asyncio.ensure_future(ping)
    try:
        for _ in range(SILENT_SECONDS):
            await asyncio.wait([answer], timeout=1)
            if answer.done():
                answer.result()
                return True
        return False
    finally:
        answer.cancel()
