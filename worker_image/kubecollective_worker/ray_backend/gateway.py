"""The way out of a pod: a thread in the leader that speaks to Ray for the pod's other ranks.

It forwards their messages, tells the other pods when one of them leaves, and watches the next pod
in the ring. It goes on after its own rank has left, until the pod's last rank has.
"""

import collections
import socket
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any, cast

import ray

from . import relay
from .layout import Layout
from .mail import Bytes, Envelope, Inbox, Premises, knock, notice
from .roster import Departure

CALLS_IN_FLIGHT = 8
_TICK_SECONDS = 0.05
_LINGER_SECONDS = 10.0
_FLUSH_SECONDS = 2.0
_LOST = Departure(None, "died, or its pod cannot be reached through Ray")

Call = tuple[relay.Line, Any]


class Gateway:
    def __init__(
        self,
        layout: Layout,
        premises: Premises,
        reader: socket.socket,
        addresses: Sequence[tuple[str, str]],
    ) -> None:
        """`addresses` has, for each pod, the name of its relay and the group's name there."""
        self._layout = layout
        self._premises = premises
        self._formed = time.monotonic()
        self._addresses = addresses
        self._lines: dict[int, relay.Line] = {}
        self._inbox = Inbox(premises, reader, range(len(premises.ranks)))
        self._calls: collections.deque[Call] = collections.deque()
        self._departed: set[int] = set()
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, name="ray-gateway", daemon=True)
        self._thread.start()
        _running.add(self)

    def send(self, pod: int, envelope: Envelope, data: Bytes = b"") -> Call:
        line = self._line(pod)
        return line, line.send(self._addresses[pod][1], envelope, data)

    def finish(self, seconds: float) -> None:
        """Give the pod's other ranks some time to leave, then stop."""
        self._thread.join(seconds)
        self._stopping = True
        self._thread.join(2 * _FLUSH_SECONDS)

    def _line(self, pod: int) -> relay.Line:
        if pod not in self._lines:
            self._lines[pod] = relay.line_to(self._addresses[pod][0])
        return self._lines[pod]

    def _serve(self) -> None:
        try:
            while not self._departed.issuperset(self._premises.ranks):
                last = self._stopping
                closed = self._inbox.wait(_TICK_SECONDS)
                if not ray.is_initialized():
                    return  # any call would start a new cluster
                self._forward()
                for index in closed:
                    self._announce([self._premises.ranks[index]], self._premises.departure(index))
                if last:
                    break
                self._watch()
            deadline = time.monotonic() + _FLUSH_SECONDS
            for line, call in self._calls:
                line.settled(call, max(0, deadline - time.monotonic()))
        finally:
            self._inbox.hang_up()
            _running.discard(self)

    def _forward(self) -> None:
        for envelope, data, cell in self._inbox.drain():
            if envelope.destination is None:
                self._departed.update(cast("tuple[Sequence[int], Departure]", envelope.tag)[0])
                continue
            self._calls.append(self.send(self._layout.pod_of[envelope.destination], envelope, data))
            if cell:
                cell.free.post()
            while len(self._calls) > CALLS_IN_FLIGHT and not self._stopping:
                line, call = self._calls[0]
                if line.settled(call):
                    self._calls.popleft()

    def _watch(self) -> None:
        """Probe the next pod that still has ranks, and report any pod that is known to be lost."""
        pods = self._layout.pods
        ahead = [(self._layout.pod + step) % len(pods) for step in range(1, len(pods))]
        present = [pod for pod in ahead if not self._departed.issuperset(pods[pod])]
        if present:
            self._line(present[0]).probe()
        for pod in present:
            if pod in self._lines and self._lines[pod].lost(self._addresses[pod][1], self._formed):
                self._announce(pods[pod], _LOST)
                for door in self._premises.doors[:-1]:
                    knock(door, notice(pods[pod], _LOST), b"", lambda: None)

    def _announce(self, ranks: Sequence[int], departure: Departure) -> None:
        self._departed.update(ranks)
        for pod, members in enumerate(self._layout.pods):
            if pod != self._layout.pod and not self._departed.issuperset(members):
                self._calls.append(self.send(pod, notice(ranks, departure)))


_running: set[Gateway] = set()


def finish_all() -> None:
    """At exit, when this process's ranks have left. A process that is crashing does not linger."""
    deadline = time.monotonic() + (0 if hasattr(sys, "last_value") else _LINGER_SECONDS)
    for gateway in list(_running):
        gateway.finish(max(0, deadline - time.monotonic()))
