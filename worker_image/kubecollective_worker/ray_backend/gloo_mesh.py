"""Gloo's connections between all ranks of a group. They only move bytes, with sends and receives.

A thread that waits in Gloo cannot be interrupted, and Gloo does not wake it if the connection ends
in the middle of a message. So a `Waiter` thread waits there, and the caller polls that.
"""

from __future__ import annotations

import contextlib
import ctypes
import enum
import itertools
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .group_state import POLL_SECONDS
from .layout import Layout

#: Gloo ends a process that is sent more than its receive holds, but lets a message be shorter.
#: So a message of unknown size starts with a frame of at most a known size.
FRAME_BYTES = 320 << 10

#: Entered while Gloo's event loop is made, for a caller that must tell it from other loops.
LoopScope = Callable[[], contextlib.AbstractContextManager[object]]

_EXIT_SECONDS = 1.0


class Tag(enum.IntEnum):
    """Gloo pairs the sends and receives of two ranks in order, for each tag.

    Each stands for two of Gloo's: this number towards a lower rank, and the next towards a higher.
    """

    COLLECTIVE, MESSAGE, ACKNOWLEDGEMENT, NEVER_SENT = range(0, 8, 2)


class Operation(NamedTuple):
    """A send or receive that Gloo has been given."""

    peer: int
    work: Any  # None if the connection had ended

    def wait(self, seconds: float) -> bool:
        """Whether it has succeeded. If `seconds` pass first, Gloo closes all its connections."""
        try:
            return self.work is not None and self.work.wait(timedelta(seconds=seconds))
        except RuntimeError:
            return False


class Mesh:
    """One rank's connections. Any thread may use them."""

    def __init__(
        self, layout: Layout, store: Any, address: str, seconds: float, scope: LoopScope
    ) -> None:
        """Listen on `address`, and connect to the ranks that use the same, unused, `store`."""
        gloo = dist.ProcessGroupGloo
        options = gloo._Options()
        with scope():
            device = gloo.create_device(hostname=address, lazy_init=False)
        # Gloo does not read a connection while it writes to it, and a ring of two pods does both.
        # So they get one for each direction: torch makes one for each device, and chooses by tag.
        options._devices = [device] * (2 if len(layout.pods) == 2 else 1)
        options._threads = 1  # for its own collectives, which are not used
        options._timeout = timedelta(seconds=seconds)
        self._group = gloo(store, layout.rank, layout.world_size, options)
        self._rank = layout.rank
        self._peers = [peer for peer in range(layout.world_size) if peer != layout.rank]
        self._waiters: list[Waiter] = []
        self._closing = threading.Lock()
        _meshes.add(self)

    def send(self, peer: int, tag: Tag, data: memoryview) -> Operation:
        """Gloo sends once the peer has posted its receive. `data` must not be empty."""
        return self._post("send", peer, tag + (self._rank < peer), data)

    def receive(self, peer: int, tag: Tag, into: memoryview) -> Operation:
        return self._post("recv", peer, tag + (peer < self._rank), into)

    def new_waiter(self) -> Waiter:
        """A waiter that ends when the mesh closes."""
        with self._closing:
            self._waiters.append(waiter := Waiter())
            if self._group is None:
                waiter.stop()
        return waiter

    def close(self) -> None:
        """Close every connection. Once this has returned, Gloo touches no memory that it was given.

        torch has no call for that, but Gloo does it whenever a wait times out. That takes a peer
        that is still connected, so each is tried.
        """
        with self._closing:
            for peer, direction in itertools.product(self._peers, range(2)):
                byte = memoryview(bytearray(1))
                self._post("recv", peer, Tag.NEVER_SENT + direction, byte).wait(0.001)
            self._group = None
            for waiter in self._waiters:
                waiter.stop()

    def _post(self, method: str, peer: int, tag: int, memory: memoryview) -> Operation:
        if (group := self._group) is not None:
            with contextlib.suppress(RuntimeError):
                tensor = torch.frombuffer(memory, dtype=torch.uint8)
                return Operation(peer, getattr(group, method)([tensor], peer, tag))
        return Operation(peer, None)


class Batch:
    """Operations that a `Waiter` waits for, in order, until one fails."""

    def __init__(self, operations: Sequence[Operation], seconds: float) -> None:
        #: The peer of the operation that is being waited for, or that has failed.
        self.peer = operations[0].peer
        #: When an operation failed, by `time.monotonic`.
        self.failed_at: float | None = None
        self._operations = operations
        self._seconds = seconds
        self._pending = threading.Lock()
        self._pending.acquire()

    def poll(self) -> bool:
        """Block for up to `POLL_SECONDS`, and return whether all have succeeded."""
        if self.failed_at:
            time.sleep(POLL_SECONDS / 10)  # The caller now waits to be told why.
            return False
        return self._pending.acquire(timeout=POLL_SECONDS) and not self.failed_at

    def _wait(self) -> None:
        for operation in self._operations:
            self.peer = operation.peer
            if not operation.wait(self._seconds):
                self.failed_at = time.monotonic()
                break
        self._operations = ()
        self._pending.release()


class Waiter:
    """A thread that waits for one batch after another."""

    def __init__(self) -> None:
        self._batches: queue.SimpleQueue[Batch | None] = queue.SimpleQueue()
        start_thread("ray-waiter", self._serve)

    def watch(self, operations: Sequence[Operation], timeout: float) -> Batch:
        self._batches.put(batch := Batch(operations, outlasting(timeout)))
        return batch

    def stop(self) -> None:
        self._batches.put(None)

    def _serve(self) -> None:
        while batch := self._batches.get():
            batch._wait()


_meshes: weakref.WeakSet[Mesh] = weakref.WeakSet()
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def outlasting(timeout: float) -> float:
    """Gloo's timeout, for a wait that has one of its own. It only frees a forgotten thread."""
    return 2 * timeout + 60


def start_thread(name: str, target: Callable[..., None], *args: object) -> None:
    """Start a thread that waits in Gloo, and ends by itself once its mesh is closed."""
    thread = threading.Thread(target=target, args=args, name=name, daemon=True)
    thread.start()
    _threads.add(thread)


def finish_all() -> None:
    """At exit, let the threads end: one that left Gloo as Python shuts down would abort it."""
    deadline = time.monotonic() + _EXIT_SECONDS
    for thread in list(_threads):
        thread.join(max(0, deadline - time.monotonic()))


def _keep_in_child() -> None:
    """A child must never free a mesh. That would wait for threads which only the parent has."""
    for mesh in list(_meshes):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(mesh))


os.register_at_fork(after_in_child=_keep_in_child)
