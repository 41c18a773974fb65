"""A minimal HTTP and WebSocket client for the connection to a coordinator.

No library fits: a group's pods have only aiohttp, whose event loop would cost more than the rest of
a warm call, and the connection may be a port-forward, which is not a real socket.
"""

from __future__ import annotations

import base64
import contextlib
import http.client
import io
import json
import os
import select
import socket
from typing import Any, Protocol

from kubecollective_worker.contracts.tunnels import tune

_FINAL, _BINARY = 0x80, 0x2
_MASKED = 0x80
#: WebSocket masking keeps a web page from forging requests to a proxy. No web page chooses
#: these bytes, so the mask may be zero.
_NO_MASK = bytes(4)
_CHUNK_BYTES = 1 << 20


class Socket(Protocol):
    """The methods of `socket.socket` that this module uses. `PortForward` has them too."""

    def sendall(self, data: bytes | memoryview, /) -> None: ...
    def recv_into(self, buffer: Any, /) -> int: ...
    def settimeout(self, seconds: float | None, /) -> None: ...
    def fileno(self) -> int: ...
    def shutdown(self, how: int, /) -> None: ...
    def close(self) -> None: ...


class RequestRejected(Exception):
    """The coordinator answered with an HTTP error."""


class _Reader(io.RawIOBase):
    def __init__(self, sock: Socket) -> None:
        self._socket = sock

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._socket.recv_into(buffer)


class Stream:
    """One connection to a coordinator, for one HTTP request, a WebSocket or a tunnel.

    Its methods raise OSError when the connection fails. It cannot be used after that.
    """

    def __init__(self, sock: Socket, token: str) -> None:
        self._socket = sock
        self._token = token
        self._reader = io.BufferedReader(_Reader(sock), 1 << 16)

    def __del__(self) -> None:
        self.close()

    def request(self, method: str, path: str, timeout: float | None) -> Any:
        """Send the connection's only request, and return the JSON of its response."""
        return self._http_exchange(
            method, path, "Connection: close\r\nContent-Length: 0\r\n", 200, timeout
        )

    def upgrade(self, path: str, timeout: float) -> None:
        """Turn the connection into a WebSocket."""
        headers = (
            "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
            f"Sec-WebSocket-Key: {base64.b64encode(os.urandom(16)).decode()}\r\n"
        )
        self._http_exchange("GET", path, headers, 101, timeout)

    def switch_protocol(self, path: str, headers: str, timeout: float) -> None:
        """Turn the connection into one for `read` and `write`, which then have no timeout."""
        self._http_exchange("GET", path, headers, 101, timeout)
        self._socket.settimeout(None)

    def read(self, size: int) -> bytes:
        """Receive exactly so many bytes."""
        data = self._reader.read(size)
        if len(data) < size:
            raise ConnectionError("the connection to the coordinator was closed")
        return data

    def write(self, data: bytes) -> None:
        self._socket.sendall(data)

    def send(self, message: bytes, timeout: float) -> None:
        """Send one WebSocket message. The timeout applies to each chunk of a large one."""
        frame = memoryview(frame_header(len(message)) + message)
        self._socket.settimeout(timeout)
        for start in range(0, len(frame), _CHUNK_BYTES):
            self._socket.sendall(frame[start : start + _CHUNK_BYTES])

    def receive(self, timeout: float) -> bytes:
        self._socket.settimeout(timeout)
        kind, size = self.read(2)
        if kind != _FINAL | _BINARY:  # The only other frame that a coordinator sends is Close.
            raise ConnectionError("the coordinator closed the connection")
        if size >= 126:
            size = int.from_bytes(self.read(2 if size == 126 else 8), "big")
        return self.read(size)

    def is_idle(self) -> bool:
        """Whether there is nothing to read, not even the end of the stream."""
        try:
            return not select.select([self._socket], [], [], 0)[0]
        except ValueError:  # The descriptor is above select's limit.
            return False

    def abort(self) -> None:
        """Make another thread's send or receive fail."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _http_exchange(
        self, method: str, path: str, headers: str, expected: int, timeout: float | None
    ) -> Any:
        self._socket.settimeout(timeout)
        self._socket.sendall(
            f"{method} {path} HTTP/1.1\r\nHost: coordinator\r\n"
            f"Authorization: Bearer {self._token}\r\n{headers}\r\n".encode()
        )
        try:
            status = int(self._reader.readline(1024).split()[1])
            size = int(http.client.parse_headers(self._reader).get("Content-Length", 0))
        except (IndexError, ValueError, http.client.HTTPException):
            raise ConnectionError("the coordinator did not answer") from None
        body = self.read(size)
        if status == expected:
            return json.loads(body) if body else None
        if status == 503:  # Like a coordinator that does not listen yet, this is worth a retry.
            raise ConnectionError(body.decode(errors="replace"))
        if status == 404:
            raise RequestRejected("the group runs an earlier release, until its pods are replaced")
        try:
            reason = json.loads(body)["error"]
        except (KeyError, TypeError, ValueError):
            reason = f"the coordinator answered {status}: {body[:200].decode(errors='replace')}"
        raise RequestRejected(reason)


def frame_header(size: int, opcode: int = _BINARY) -> bytes:
    """What a WebSocket client sends before a message of so many bytes."""
    if size < 126:
        length = bytes([_MASKED | size])
    elif size < 1 << 16:
        length = bytes([_MASKED | 126]) + size.to_bytes(2, "big")
    else:
        length = bytes([_MASKED | 127]) + size.to_bytes(8, "big")
    return bytes([_FINAL | opcode]) + length + _NO_MASK


def dial(address: str, timeout: float) -> Socket:
    """Open a TCP connection to `host:port`."""
    host, _, port = address.rpartition(":")
    sock = socket.create_connection((host.strip("[]"), int(port)), timeout)
    tune(sock)
    return sock
