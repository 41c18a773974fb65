"""A Kubernetes port-forward to one port of a pod, with the interface of a socket.

The Kubernetes library's own wrapper copies through a thread and a socket pair, buffers without
limit and has no timeouts. One port needs none of that: the first byte of each WebSocket message
says whether it is data or an error, and the first message of each kind only repeats the port.

The library only opens the connection. Its framing copies and masks each byte several times in
Python, and lets two threads into one TLS connection at once.
"""

from __future__ import annotations

import collections
import selectors
import socket
import ssl
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import websocket
from kubernetes.stream import ws_client

from kubecollective.client.kube_client import ApiError, KubeClient, error_message
from kubecollective.client.stream import frame_header
from kubecollective_worker.contracts.tunnels import tune

_DATA, _ERROR = b"\0", b"\1"
_PORT_BYTES = 2
_CONNECT_SECONDS = 20.0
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
        #: That of the present message, which a proxy may have split into several frames.
        self._channel = b""
        self._port_bytes_left = collections.Counter({_DATA: _PORT_BYTES, _ERROR: _PORT_BYTES})
        #: The latest ping, until it is answered.
        self._ping: collections.deque[bytes] = collections.deque(maxlen=1)
        try:
            tune(self._socket)
            self._socket.setblocking(False)
            while self._port_bytes_left[_DATA]:
                if not self._begin_frame():
                    raise ConnectionError("the port-forward was closed")
        except BaseException:
            self.close()
            raise

    def sendall(self, data: bytes | memoryview, /) -> None:
        with self._sending:
            self._write(b"".join([frame_header(len(data) + 1), _DATA, data]))
        self._answer_ping()

    def recv_into(self, buffer: Any, /) -> int:
        while not self._left:
            if not self._begin_frame():
                return 0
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

    def _begin_frame(self) -> bool:
        """Read the next frame up to its data, if it has any. Return False if it is Close."""
        kind, size = self._read(2)
        opcode = kind & 0xF
        if size >= 126:
            size = int.from_bytes(self._read(2 if size == 126 else 8), "big")
        if opcode in (_CLOSE, _PING, _PONG):
            payload = self._read(size)
            if opcode == _PING:
                self._ping.append(payload)
                self._answer_ping()
            return opcode != _CLOSE
        if opcode != _CONTINUATION:
            self._channel = b""
        if size and not self._channel:
            self._channel, size = self._read(1), size - 1
        skipped = len(self._read(min(size, self._port_bytes_left[self._channel])))
        self._port_bytes_left[self._channel] -= skipped
        self._left = size - skipped
        if self._left and self._channel != _DATA:
            raise ConnectionError(self._read(self._left).decode(errors="replace"))
        return True

    def _answer_ping(self) -> None:
        """Leaves the answer to a thread that is sending, which may be waiting for this one."""
        while self._ping and self._sending.acquire(blocking=False):
            try:
                if self._ping:
                    payload = self._ping.pop()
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
    opened: Future[websocket.WebSocket] = Future()

    def open_websocket() -> None:
        try:
            address = ws_client.get_websocket_url(url)
            opened.set_result(ws_client.create_websocket(kube.configuration, address, headers))
        except Exception as error:
            opened.set_exception(error)

    # The library takes no timeout, and a dropped VPN or a stuck proxy never answers.
    threading.Thread(target=open_websocket, name="port-forward", daemon=True).start()
    if not wait([opened], _CONNECT_SECONDS).done:
        raise TimeoutError("the Kubernetes API server did not answer")
    try:
        connection = opened.result().sock
    except websocket.WebSocketBadStatusException as error:
        reason = error_message(error.status_code, error.resp_body or b"")
        if error.status_code in (401, 403):
            raise ApiError(reason, error.status_code) from None
        raise ConnectionError(reason) from None
    except websocket.WebSocketTimeoutException as error:
        raise TimeoutError(str(error)) from None
    except websocket.WebSocketException as error:
        raise ConnectionError(str(error)) from None
    assert connection
    return connection
