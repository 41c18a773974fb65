"""A Kubernetes port-forward to one port of a pod, with the interface of a socket.

The Kubernetes library's own wrapper copies through a thread and a socket pair, buffers without
limit and has no timeouts. One port needs none of that: the first byte of each WebSocket message
says whether it is data or an error, and the first message of each kind only repeats the port.

The library only opens the connection. Its framing copies and masks each byte several times in
Python, and lets two threads into one TLS connection at once.
"""

from __future__ import annotations

import selectors
import socket
import ssl
import threading
from collections.abc import Callable
from typing import Any

import websocket
from kubernetes.stream import ws_client

from kubecollective.client.kube_client import ApiError, KubeClient, error_message
from kubecollective.client.stream import frame_header
from kubecollective_worker.contracts.tunnels import tune

_DATA = b"\0"
_CHANNELS = 2
_CONTINUATION, _CLOSE, _PING, _PONG = 0x0, 0x8, 0x9, 0xA
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class PortForward:
    """One thread may receive while another sends."""

    def __init__(self, kube: KubeClient, pod: str, port: int, timeout: float) -> None:
        self._socket = _connect(kube, pod, port)
        self._timeout: float | None = timeout
        self._in_tls = threading.Lock()
        self._sending = threading.Lock()
        #: How much of the present frame's data is still to be received.
        self._left = 0
        try:
            tune(self._socket)
            self._socket.setblocking(False)
            for _ in range(_CHANNELS):
                self._read(self._read_header()[1])
        except BaseException:
            self.close()
            raise

    def sendall(self, data: bytes | memoryview, /) -> None:
        with self._sending:
            self._write(b"".join([frame_header(len(data) + 1), _DATA, data]))

    def recv_into(self, buffer: Any, /) -> int:
        while not self._left:
            opcode, size = self._read_header()
            if opcode == _CLOSE:
                return 0
            if opcode == _PING:
                self._answer_ping(self._read(size))
            elif opcode == _PONG:
                self._read(size)
            elif opcode == _CONTINUATION or not size:
                self._left = size
            elif self._read(1) == _DATA:
                self._left = size - 1
            else:
                raise ConnectionError(self._read(size - 1).decode(errors="replace"))
        size = self._receive_into(memoryview(buffer)[: self._left])
        self._left -= size
        return size

    def settimeout(self, seconds: float | None, /) -> None:
        self._timeout = seconds

    def fileno(self) -> int:
        return self._socket.fileno()

    def shutdown(self, how: int, /) -> None:
        # SSLSocket's own method would turn TLS off under the thread that is using it.
        socket.socket.shutdown(self._socket, how)

    def close(self) -> None:
        self._socket.close()

    def _read_header(self) -> tuple[int, int]:
        kind, size = self._read(2)
        if size >= 126:
            size = int.from_bytes(self._read(2 if size == 126 else 8), "big")
        return kind & 0xF, size

    def _answer_ping(self, payload: bytes) -> None:
        """Does not wait for a thread that is sending, which may be waiting for this one."""
        if self._sending.acquire(blocking=False):
            try:
                self._write(frame_header(len(payload), _PONG) + payload)
            finally:
                self._sending.release()

    def _read(self, size: int) -> bytes:
        rest = data = memoryview(bytearray(size))
        while rest:
            rest = rest[self._receive_into(rest) :]
        return bytes(data)

    def _receive_into(self, buffer: memoryview) -> int:
        if size := self._when_ready(self._socket.recv_into, buffer, selectors.EVENT_READ):
            return size
        raise ConnectionError("the port-forward was closed")

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._when_ready(self._socket.send, rest, selectors.EVENT_WRITE) :]

    def _when_ready(self, move: Callable[[memoryview], int], data: memoryview, event: int) -> int:
        """Call `move` under the lock, since OpenSSL is not thread-safe, and wait outside it."""
        while True:
            try:
                with self._in_tls:
                    return move(data)
            except ssl.SSLWantReadError:
                wanted = selectors.EVENT_READ
            except ssl.SSLWantWriteError:
                wanted = selectors.EVENT_WRITE
            except BlockingIOError:
                wanted = event
            with _Selector() as selector:
                selector.register(self._socket, wanted)
                if not selector.select(self._timeout):
                    raise TimeoutError("timed out")


def _connect(kube: KubeClient, pod: str, port: int) -> socket.socket:
    url, headers = kube.url_and_headers(kube.path("pods", pod, "portforward"), {"ports": port})
    try:
        opened = ws_client.create_websocket(
            kube.configuration, ws_client.get_websocket_url(url), headers
        )
    except websocket.WebSocketBadStatusException as error:
        reason = error_message(error.status_code, error.resp_body or b"")
        if error.status_code in (401, 403):
            raise ApiError(reason, error.status_code) from None
        raise ConnectionError(reason) from None
    except websocket.WebSocketTimeoutException as error:
        raise TimeoutError(str(error)) from None
    except websocket.WebSocketException as error:
        raise ConnectionError(str(error)) from None
    connection: socket.socket = opened.sock
    return connection
