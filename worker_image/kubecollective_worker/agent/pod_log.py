"""Copies the ranks' output to the pod's log, however slowly that is read.

What is not yet copied waits in the ranks' log files. Only one block is in memory, and only a thread
ever waits for the reader.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
from dataclasses import dataclass

from kubecollective_worker.host.logs import Log

#: How much output may wait on the pod's disk. Beyond that the oldest is dropped.
MAX_BACKLOG_BYTES = 512 << 20
#: How long a pod that is stopping waits for the reader: first for all, then for the last lines.
FLUSH_SECONDS = 3.0
_LAST_LINES_BYTES = 1 << 14
_POLL_SECONDS = 0.1


@dataclass
class _Source:
    #: Only the lines that hold this are copied.
    containing: bytes
    #: A line to write before any of the log's own.
    heading: bytes = b""
    #: Nothing more is written to it, so an unfinished last line is copied too.
    ended: bool = False
    #: It is closed once it is copied.
    released: bool = False


class PodLog:
    def __init__(self) -> None:
        stdout = os.environ.get("KUBECOLLECTIVE_POD_LOG", "/dev/stdout")
        paths = (stdout, os.environ.get("KUBECOLLECTIVE_POD_STDERR", stdout))
        #: The container's standard output, and its standard error.
        self._descriptors = [os.open(path, os.O_WRONLY | os.O_APPEND) for path in paths]
        self._sources: dict[Log, _Source] = {}
        self._wake, self._caught_up = asyncio.Event(), asyncio.Event()

    def follow(self, log: Log, containing: bytes = b"", heading: str = "") -> None:
        self._sources[log] = _Source(containing, heading.encode())

    def end(self, log: Log) -> None:
        """The process that wrote this log has ended."""
        if not self._sources[log].ended:
            self._sources[log].ended = True
            self._wake.set()

    def release(self, log: Log) -> None:
        """Remove a log's file. What is left of it is still copied."""
        self.end(log)
        self._sources[log].released = True
        log.unlink()

    def limit_backlog(self) -> None:
        """Keep the pod's disk from filling up. Call it often, because `copy` may be blocked."""
        if sum(log.backlog for log in self._sources) > MAX_BACKLOG_BYTES:
            for log in self._sources:
                log.limit_backlog(MAX_BACKLOG_BYTES // len(self._sources))

    async def copy(self) -> None:
        """Copy for ever: the ranks' logs in turn, and those of earlier processes first."""
        while True:
            self._wake.clear()
            earlier = [log for log, source in self._sources.items() if source.released]
            copied = [await self._copy_block(log) for log in earlier or list(self._sources)]
            if not (earlier or any(copied) or self._wake.is_set()):
                self._caught_up.set()
                await _wait(self._wake, _POLL_SECONDS)

    async def flush(self) -> None:
        """Wait until all is copied. If that takes too long, go on with the last lines alone."""
        self._caught_up.clear()
        self._wake.set()
        if not await _wait(self._caught_up, FLUSH_SECONDS):
            for log in self._sources:
                log.limit_backlog(_LAST_LINES_BYTES)
            await _wait(self._caught_up, FLUSH_SECONDS)

    async def _copy_block(self, log: Log) -> bool:
        """Returns whether there was anything to copy."""
        source = self._sources[log]
        heading, source.heading = source.heading, b""
        blocks = [(False, heading)] if heading else log.new_lines(final=source.ended)
        if not (blocks or log.backlog):
            if source.released:
                del self._sources[log]
                log.close()
            return False
        await asyncio.to_thread(self._write, blocks, source.containing)
        return True

    def _write(self, blocks: list[tuple[bool, bytes]], containing: bytes) -> None:
        for stderr, block in blocks:
            if containing:
                block = b"".join(line for line in block.splitlines(True) if containing in line)
            lines = memoryview(block)
            while lines:
                lines = lines[os.write(self._descriptors[stderr], lines) :]


async def _wait(event: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    return event.is_set()
