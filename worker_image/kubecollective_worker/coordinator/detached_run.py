"""One detached run: its place in the role's queue, the end of its output, and how it ended."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import itertools
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kubecollective_worker.contracts import streams
from kubecollective_worker.contracts.calls import Call, CallResult, ResultKind
from kubecollective_worker.contracts.limits import MAX_KEPT_OUTPUT_BYTES, OUTPUT_PIECE_BYTES
from kubecollective_worker.contracts.protocol import MAX_LOG_TAIL, MAX_MESSAGE
from kubecollective_worker.contracts.runs import RunReport, RunState
from kubecollective_worker.contracts.websocket import BATCH_BYTES
from kubecollective_worker.sequencing.sequencer import Sequencer

_STOP_POLL_SECONDS = 0.05


class KeptOutput:
    """The latest pieces of all ranks' output, in their order. A position counts pieces."""

    def __init__(self) -> None:
        #: The position of the oldest piece that is kept.
        self.start = 0
        self._pieces: collections.deque[tuple[int, bytes]] = collections.deque()
        self._size = 0

    @property
    def end(self) -> int:
        return self.start + len(self._pieces)

    def add(self, rank: int, data: bytes) -> None:
        self._pieces.append((rank, data))
        self._size += len(data) + OUTPUT_PIECE_BYTES
        while self._size > MAX_KEPT_OUTPUT_BYTES:
            self._size -= len(self._pieces.popleft()[1]) + OUTPUT_PIECE_BYTES
            self.start += 1

    def batch(self, position: int) -> list[tuple[int, bytes]]:
        """The rank and the bytes of the pieces from `position` on, as many as fill a message."""
        batch, size = [], 0
        for rank, data in itertools.islice(self._pieces, position - self.start, None):
            batch.append((rank, data))
            if (size := size + len(data) + OUTPUT_PIECE_BYTES) >= BATCH_BYTES:
                break
        return batch

    def tail(self, rank: int) -> str:
        own = (data for printer, data in self._pieces if printer == rank)
        return streams.unmarked(b"".join(own)[-MAX_LOG_TAIL:]).decode(errors="replace")


class DetachedRun:
    """It is the listener of its call, so the call lasts whether or not a client is connected."""

    def __init__(
        self,
        report: RunReport,
        call: Call,
        sequencer: Sequencer,
        publish: Callable[[RunReport], None],
    ) -> None:
        self.report = report
        self.output = KeptOutput()
        self._sequencer, self._publish = sequencer, publish
        self._changed = asyncio.Event()
        self._result = sequencer.submit(call, self)
        self._result.add_done_callback(self._on_result)
        publish(report)

    def started(self, epoch: int) -> None:
        self._update(state=RunState.RUNNING.value, began=time.time())

    def printed(self, rank: int, data: bytes) -> None:
        self.output.add(rank, data)
        self._wake()

    async def changed(self, seconds: float) -> None:
        """Wait for more output or another state, but no longer than `seconds`."""
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._changed.wait(), seconds)

    async def stop(self) -> None:
        """Interrupt the run, and wait until the ranks are free."""
        self._result.cancel()
        while not self.report.ended or self._sequencer.running is self:  # noqa: ASYNC110
            await asyncio.sleep(_STOP_POLL_SECONDS)

    def _on_result(self, future: asyncio.Future[CallResult]) -> None:
        if future.cancelled():
            self._end(RunState.STOPPED)
        elif (result := future.result()).kind is ResultKind.DONE:
            self._end(RunState.SUCCEEDED, exit_code=0)
        else:
            # The later lines are about the warm ranks' state, which a command does not use.
            message = result.message.partition("\n")[0][:MAX_MESSAGE]
            if result.exit_code is not None:
                message = (
                    f"on rank {result.rank}, the command ended with exit code {result.exit_code}"
                )
            self._end(
                RunState.TIMED_OUT if result.kind is ResultKind.TIMED_OUT else RunState.FAILED,
                message=message,
                rank=result.rank,
                exit_code=result.exit_code,
                log_tail="" if result.rank is None else self.output.tail(result.rank),
            )

    def _end(self, state: RunState, **fields: Any) -> None:
        self._update(state=state.value, ended=time.time(), **fields)

    def _update(self, **fields: Any) -> None:
        self.report = replace(self.report, **fields)
        self._publish(self.report)
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
