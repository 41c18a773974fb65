"""Collects garbage once a rank is idle, after a call that was passed Ray's references.

A reference in a cycle, as in a Ray Data shard that has been read, keeps its object in Ray's store.
Python collects cycles only while it allocates, which an idle rank does not. Collecting after each
call would take far longer than a short call.
"""

from __future__ import annotations

import gc
import threading

from kubecollective_worker.pickling import ray_references

_IDLE_SECONDS = 1.0


class IdleCollection:
    def __init__(self) -> None:
        self._due = False
        self._timer: threading.Timer | None = None

    def call_began(self, payload: bytes) -> None:
        """Waits for a collection that has begun, so that no finalizer runs beside the call."""
        if self._timer:
            self._timer.cancel()
            self._timer.join()
            self._timer = None
        self._due = self._due or ray_references.are_in(payload)

    def call_ended(self) -> None:
        if self._due and not self._timer:
            self._timer = threading.Timer(_IDLE_SECONDS, self._collect)
            self._timer.daemon = True
            self._timer.start()

    def _collect(self) -> None:
        self._due = False
        if gc.isenabled():
            gc.collect()
