"""Gloo's connections between all ranks of a group. They only move bytes, with sends and receives.

A thread that waits in Gloo cannot be interrupted, and Gloo does not wake it if the connection ends
in the middle of a message. So a `Waiter` thread waits there, and the caller polls that. A forgotten
thread, and with it Gloo's event loop, lasts until its `outlasting` timeout.
"""

from __future__ import annotations

import enum
import itertools
import queue
import socket
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from kubecollective_worker.host import sockets

from .group_state import POLL_SECONDS
from .layout import Layout

#: Gloo ends a process that is sent more than its receive holds, but lets a message be shorter.
#: So a message of unknown size starts with a frame of at most a known size.
FRAME_BYTES = 320 << 10

#: The longest wait. Gloo counts nanoseconds, which would overflow after some centuries.
FOREVER = 10 * 365 * 86400.0

_EXIT_SECONDS = 1.0


class Tag(enum.IntEnum):
    """Gloo pairs the sends and receives of two ranks in order, for each tag."""

    FRAME, COLLECTIVE, MESSAGE, ACKNOWLEDGEMENT, NEVER_SENT = range(0, 10, 2)

    def between(self, source: int, destination: int) -> int:
        """The number for Gloo, which is odd or even by the direction. That chooses a connection.

        An acknowledgement takes that of its message. So the request for it arrives before the
        message does, and it is written at once.
        """
        return self + ((source < destination) != (self is Tag.ACKNOWLEDGEMENT))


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

    def __init__(self, layout: Layout, store: Any, address: str, seconds: float) -> None:
        """Listen on `address`, and connect to the ranks that use the same, unused, `store`."""
        gloo = dist.ProcessGroupGloo
        options = gloo._Options()
        with sockets.standalone_loops() as self._loops:  # Only `close` may end its connections.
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

    def send(self, peer: int, tag: Tag, data: memoryview) -> Operation:
        """Gloo sends once the peer has posted its receive. `data` must not be empty."""
        return self._post("send", peer, tag.between(self._rank, peer), data)

    def receive(self, peer: int, tag: Tag, into: memoryview) -> Operation:
        return self._post("recv", peer, tag.between(peer, self._rank), into)

    def new_waiter(self) -> Waiter:
        """A waiter that is stopped when the mesh closes."""
        with self._closing:
            self._waiters.append(waiter := Waiter())
            if self._group is None:
                waiter.stop()
        return waiter

    def close(self) -> None:
        """Close every connection. Once this has returned, Gloo touches no memory that it was given.

        torch has no call for that. Shutting the sockets is quick, but Gloo may still be reading
        what had arrived. So a wait is then left to time out, for each peer that is still connected.
        That makes Gloo close all the rest before it returns, though at 10 ms for each.
        """
        with self._closing:
            if self._group is None:
                return
            sockets.shut_loops(self._loops, socket.SHUT_RD)  # Writing must not raise SIGPIPE.
            for peer, direction in itertools.product(self._peers, range(2)):
                byte = memoryview(bytearray(1))
                self._post("recv", peer, Tag.NEVER_SENT + direction, byte).wait(0.001)
            self._group = None
            for waiter in self._waiters:
                waiter.stop()

    def _post(self, method: str, peer: int, tag: int, memory: memoryview) -> Operation:
        if (group := self._group) is None:
            return Operation(peer, None)
        # torch crashes when an operation that its profiler saw begin ends after the profile has.
        torch.autograd._enable_record_function(False)  # on this thread only
        try:
            tensor = torch.frombuffer(memory, dtype=torch.uint8)
            return Operation(peer, getattr(group, method)([tensor], peer, tag))
        except RuntimeError:
            return Operation(peer, None)
        finally:
            torch.autograd._enable_record_function(True)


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


_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def outlasting(timeout: float) -> float:
    """Gloo's timeout, for a wait that has one of its own. It only frees a forgotten thread."""
    return min(2 * timeout + 60, FOREVER)


def start_thread(name: str, target: Callable[..., None], *args: object) -> None:
    """Start a thread that may wait in Gloo, for `finish_all` to know."""
    thread = threading.Thread(target=target, args=args, name=name, daemon=True)
    thread.start()
    _threads.add(thread)


def finish_all() -> None:
    """At exit, let the threads end: one that left Gloo as Python shuts down would abort it."""
    deadline = time.monotonic() + _EXIT_SECONDS
    for thread in list(_threads):
        thread.join(max(0, deadline - time.monotonic()))
