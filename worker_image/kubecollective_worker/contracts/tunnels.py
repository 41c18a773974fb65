"""A tunnel: a two-way stream of bytes between a client and a service in the pod of one rank.

    client                      coordinator                 agent
    GET TUNNEL_PATH      ->     open_tunnel, by Ray   ->
                                                      <-    GET POD_PATH, with the call's ticket
                         <-     101              101  ->
    message: the service and its arguments            ->
                         <-     message: the service's reply, or why it refuses
    the service's own bytes     <->

Both ends connect to the coordinator with the group's token, so nothing listens in a worker pod.

A port-forward cannot close one direction alone, so between the client and the coordinator the bytes
travel in frames. Each begins with its length, or is only `END` or `KEEPALIVE`.
"""

from __future__ import annotations

import json
import socket
import struct
from collections.abc import Callable
from typing import Any

from kubecollective_worker.contracts.limits import MIB

TUNNEL_PATH = "/v1/tunnel"
POD_PATH = "/v1/tunnel/pod"
UPGRADE_HEADERS = "Connection: Upgrade\r\nUpgrade: kubecollective-tunnel\r\n"
#: How long a pod may take to connect.
OPEN_SECONDS = 10.0

LENGTH = struct.Struct("!i")
#: The sender has closed its direction.
END = 0
#: Keeps a load balancer from closing a quiet connection.
KEEPALIVE = -1
#: The most that either end moves at once.
CHUNK_BYTES = MIB // 4
MAX_MESSAGE_BYTES = 4 * MIB

_TCP_KEEPALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 4}


class Refused(Exception):
    """A service does not do what it was asked. The user reads the message."""


def encode_message(message: Any) -> bytes:
    data = json.dumps(message).encode()
    if len(data) > MAX_MESSAGE_BYTES:
        raise ValueError(f"a tunnel's message may have {MAX_MESSAGE_BYTES} bytes, not {len(data)}")
    return LENGTH.pack(len(data)) + data


def read_message(receive: Callable[[int], bytes]) -> Any:
    """Read one message, and no byte beyond it. `receive` is like a socket's `recv`."""
    (size,) = LENGTH.unpack(read_exactly(receive, LENGTH.size))
    if not 0 < size <= MAX_MESSAGE_BYTES:
        raise ConnectionError("the other end sent something that is no message")
    return json.loads(read_exactly(receive, size))


def read_exactly(receive: Callable[[int], bytes], size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (piece := receive(size - len(data))):
            raise ConnectionError("the connection was closed")
        data += piece
    return bytes(data)


def tune(connection: socket.socket) -> None:
    """Send small writes at once, and notice within a minute that a quiet peer has vanished."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_KEEPALIVE.items():
        if hasattr(socket, name):  # A client need not run on Linux.
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
