"""Collects what a call prints, and leaves the output of the actor's other threads to Ray."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from kubecollective_worker.contracts.calls import OutputChunk
from kubecollective_worker.contracts.streams import as_stderr

_KEPT_BYTES = 1 << 20


class ThreadOutput:
    """The end of one call's output. Any thread may read it."""

    def __init__(self) -> None:
        self.thread: int | None = None
        self._kept = bytearray()
        self._dropped = 0
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        self.thread = threading.get_ident()
        routers = {
            "stdout": _ThreadRouter(sys.stdout, self, bytes),
            "stderr": _ThreadRouter(sys.stderr, self, as_stderr),
        }
        for name, router in routers.items():
            setattr(sys, name, router)
        try:
            yield
        finally:
            self.thread = None  # A log handler that was made meanwhile keeps its router.
            for name, router in routers.items():
                if getattr(sys, name) is router:
                    setattr(sys, name, router.original)

    def add(self, data: bytes) -> None:
        with self._lock:
            self._kept += data
            if (excess := len(self._kept) - _KEPT_BYTES) > 0:
                del self._kept[:excess]
                self._dropped += excess

    def read(self, offset: int = 0) -> OutputChunk:
        with self._lock:
            offset = max(offset, self._dropped)
            return OutputChunk(offset, bytes(self._kept[offset - self._dropped :]))


class _ThreadRouter:
    """Replaces a standard stream, and captures only what the call's thread writes to it."""

    def __init__(
        self, original: Any, capture: ThreadOutput, mark: Callable[[bytes], bytes]
    ) -> None:
        self.original = original
        self._capture, self._mark = capture, mark

    def write(self, text: str) -> int:
        if threading.get_ident() != self._capture.thread:
            self.original.write(text)  # An old Ray's wrapper of the stream returns no length.
        else:
            self._capture.add(self._mark(str.encode(text, errors="backslashreplace")))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)
