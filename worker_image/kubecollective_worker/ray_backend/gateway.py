"""A thread in a pod's leader that sends the pod's outgoing messages through Ray.

It forwards the other ranks' messages, tells the other pods when one of them exits, and checks that
the next pod in the ring is alive. It keeps running after its own rank has left the group, until the
pod's last rank has.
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
from .group_state import PeerExit
from .ipc import Bytes, ChunkMetadata, Inbox, SharedResources, exit_notice, send_datagram
from .layout import Layout

CALLS_IN_FLIGHT = 8
_TICK_SECONDS = 0.05
_LINGER_SECONDS = 10.0
_FLUSH_SECONDS = 2.0
_POD_LOST = PeerExit(None, "died, or its pod cannot be reached through Ray")

#: A Ray call in flight: its client, and the ref to give to `RelayClient.wait_done`.
RelayCall = tuple[relay.RelayClient, Any]


class Gateway:
    def __init__(
        self,
        layout: Layout,
        resources: SharedResources,
        reader: socket.socket,
        addresses: Sequence[tuple[str, str]],
    ) -> None:
        """`addresses` has, for each pod, its relay's name and the group's key in that relay."""
        self._layout = layout
        self._resources = resources
        self._formed_at = time.monotonic()
        self._addresses = addresses
        self._clients: dict[int, relay.RelayClient] = {}
        self._inbox = Inbox(resources, reader, range(len(resources.ranks)))
        self._calls: collections.deque[RelayCall] = collections.deque()
        self._exited: set[int] = set()
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, name="ray-gateway", daemon=True)
        self._thread.start()
        _running.add(self)

    def send(self, pod: int, metadata: ChunkMetadata, data: Bytes = b"") -> RelayCall:
        client = self._client(pod)
        return client, client.send(self._addresses[pod][1], metadata, data)

    def finish(self, seconds: float) -> None:
        """Give the pod's other ranks some time to leave, then stop."""
        self._thread.join(seconds)
        self._stopping = True
        self._thread.join(2 * _FLUSH_SECONDS)

    def _client(self, pod: int) -> relay.RelayClient:
        if pod not in self._clients:
            self._clients[pod] = relay.connect(self._addresses[pod][0])
        return self._clients[pod]

    def _serve(self) -> None:
        try:
            while not self._exited.issuperset(self._resources.ranks):
                last_pass = self._stopping
                closed = self._inbox.wait(_TICK_SECONDS)
                if not ray.is_initialized():
                    return  # any call would start a new cluster
                self._forward()
                for index in closed:
                    self._announce_exit(
                        [self._resources.ranks[index]], self._resources.peer_exit(index)
                    )
                if last_pass:
                    break
                self._check_other_pods()
            deadline = time.monotonic() + _FLUSH_SECONDS
            for client, call in self._calls:
                client.wait_done(call, max(0, deadline - time.monotonic()))
        finally:
            self._inbox.hang_up()
            _running.discard(self)

    def _forward(self) -> None:
        for metadata, data, chunk_buffer in self._inbox.drain():
            if metadata.destination is None:
                self._exited.update(cast("tuple[Sequence[int], PeerExit]", metadata.tag)[0])
                continue
            self._calls.append(self.send(self._layout.pod_of[metadata.destination], metadata, data))
            if chunk_buffer:
                chunk_buffer.free.post()
            while len(self._calls) > CALLS_IN_FLIGHT and not self._stopping:
                client, call = self._calls[0]
                if client.wait_done(call):
                    self._calls.popleft()

    def _check_other_pods(self) -> None:
        """Ping the next pod that still has ranks, and announce any pod that is known to be lost."""
        pods = self._layout.pods
        ahead = [(self._layout.pod + step) % len(pods) for step in range(1, len(pods))]
        live_pods = [pod for pod in ahead if not self._exited.issuperset(pods[pod])]
        if live_pods:
            self._client(live_pods[0]).poll_liveness()
        for pod in live_pods:
            if pod in self._clients and self._clients[pod].is_lost(
                self._addresses[pod][1], self._formed_at
            ):
                self._announce_exit(pods[pod], _POD_LOST)
                for writer in self._resources.inbox_writers[:-1]:
                    send_datagram(writer, exit_notice(pods[pod], _POD_LOST), b"", lambda: None)

    def _announce_exit(self, ranks: Sequence[int], peer_exit: PeerExit) -> None:
        self._exited.update(ranks)
        for pod, members in enumerate(self._layout.pods):
            if pod != self._layout.pod and not self._exited.issuperset(members):
                self._calls.append(self.send(pod, exit_notice(ranks, peer_exit)))


_running: set[Gateway] = set()


def finish_all() -> None:
    """Stop all gateways at exit, after this process's ranks have left their groups.

    Each first waits for the rest of its pod, unless this process is crashing.
    """
    deadline = time.monotonic() + (0 if hasattr(sys, "last_value") else _LINGER_SECONDS)
    for gateway in list(_running):
        gateway.finish(max(0, deadline - time.monotonic()))
