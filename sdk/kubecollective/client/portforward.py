"""A Kubernetes port-forward to one port of a pod, with the interface of a socket.

The Kubernetes library's own wrapper copies through a thread and a socket pair, buffers without
limit and has no timeouts. One port needs none of that: the first byte of each WebSocket message
says whether it is data or an error, and the first message of each kind only repeats the port.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import websocket
from kubernetes.stream import ws_client

from kubecollective.client.kube_client import ApiError, KubeClient, error_message

_DATA = 0
_CHANNELS = 2


class PortForward:
    def __init__(self, kube: KubeClient, pod: str, port: int, timeout: float) -> None:
        url, headers = kube.url_and_headers(kube.path("pods", pod, "portforward"), {"ports": port})
        self._unread = memoryview(b"")
        with _as_os_error():
            try:
                self._websocket = ws_client.create_websocket(
                    kube.configuration, ws_client.get_websocket_url(url), headers
                )
            except websocket.WebSocketBadStatusException as error:
                reason = error_message(error.status_code, error.resp_body or b"")
                if error.status_code in (401, 403):
                    raise ApiError(reason, error.status_code) from None
                raise ConnectionError(reason) from None
            self._socket = self._websocket.sock
            try:
                self.settimeout(timeout)
                for _ in range(_CHANNELS):
                    self._websocket.recv_data()
            except BaseException:
                self.close()
                raise

    def sendall(self, data: bytes | memoryview, /) -> None:
        with _as_os_error():
            self._websocket.send_binary(bytes([_DATA]) + data)

    def recv_into(self, buffer: Any, /) -> int:
        while not self._unread:
            with _as_os_error():
                opcode, message = self._websocket.recv_data()
            if opcode == websocket.ABNF.OPCODE_CLOSE:
                return 0
            if message and message[0] != _DATA:
                raise ConnectionError(message[1:].decode(errors="replace"))
            self._unread = memoryview(message)[1:]
        size = min(len(buffer), len(self._unread))
        buffer[:size], self._unread = self._unread[:size], self._unread[size:]
        return size

    def settimeout(self, seconds: float | None, /) -> None:
        self._websocket.settimeout(seconds)

    def fileno(self) -> int:
        return int(self._socket.fileno())

    def shutdown(self, how: int, /) -> None:
        self._socket.shutdown(how)

    def close(self) -> None:
        self._socket.close()


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except websocket.WebSocketTimeoutException as error:
        raise TimeoutError(str(error)) from None
    except websocket.WebSocketException as error:
        raise ConnectionError(str(error)) from None
