"""The client's end of a tunnel to a service in a rank's pod. See `contracts.tunnels`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlencode

from kubecollective.client.coordinator import WAIT_SECONDS, CoordinatorClient
from kubecollective.client.stream import Stream
from kubecollective.errors import Error, GroupUnavailable
from kubecollective_worker.contracts import tunnels
from kubecollective_worker.contracts.tunnels import CHUNK_BYTES, END, KEEPALIVE, LENGTH


class Tunnel:
    """A two-way stream of bytes. One thread may receive while others send or close.

    Its methods block for as long as the other end needs, and raise OSError if the tunnel breaks.
    """

    def __init__(self, stream: Stream) -> None:
        #: What the service confirmed with.
        self.reply: Mapping[str, Any] = {}
        self._stream = stream
        self._sending = threading.Lock()
        self._receiving = threading.Lock()
        #: What is left of the frame that is being received.
        self._left = 0
        self._ended = False

    def send(self, data: bytes | memoryview) -> None:
        """Send all of `data`. It is not mixed with what another thread sends."""
        view = memoryview(data)
        with self._sending:
            for start in range(0, len(view), CHUNK_BYTES):
                chunk = view[start : start + CHUNK_BYTES]
                self._stream.write(LENGTH.pack(len(chunk)) + chunk)

    def receive(self, most: int = CHUNK_BYTES) -> bytes:
        """Return some bytes as soon as there are any, or b"" once the service sends no more."""
        with self._receiving:
            while not (self._left or self._ended):
                (size,) = LENGTH.unpack(self._stream.read(LENGTH.size))
                self._left, self._ended = 0 if size == KEEPALIVE else size, size == END
            data = self._stream.read(min(most, self._left))
            self._left -= len(data)
            return data

    def half_close(self) -> None:
        """Tell the service that nothing more will be sent. Receiving goes on."""
        with self._sending:
            self._stream.write(LENGTH.pack(END))

    def close(self) -> None:
        """End both directions at once. Another thread's `send` or `receive` raises OSError.

        To be sure that the service has all that was sent, first half-close and receive to the end.
        """
        self._stream.abort()
        with self._sending, self._receiving:
            self._stream.close()

    def __enter__(self) -> Tunnel:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_tunnel(
    coordinator: CoordinatorClient,
    role: str,
    rank: int,
    service: str,
    arguments: Mapping[str, Any],
    timeout: float = WAIT_SECONDS,
    cancelled: Callable[[], bool] = lambda: False,
) -> Tunnel:
    """Connect to a service in the pod of a rank, even while that is busy.

    `role` may be "" if the group has only one. `timeout` and `cancelled` end the wait for the
    group's pods. Raises `Error` if the service refuses.
    """
    request = tunnels.encode_message({"service": service, "arguments": arguments})
    path = f"{tunnels.TUNNEL_PATH}?{urlencode({'role': role, 'rank': rank})}"

    def handshake(stream: Stream) -> Tunnel:
        stream.switch_protocol(path, tunnels.UPGRADE_HEADERS, 2 * tunnels.OPEN_SECONDS)
        return Tunnel(stream)

    tunnel = coordinator.connect(
        handshake, timeout, allow_stalled=True, allow_finished=True, cancelled=cancelled
    )
    try:
        try:
            tunnel.send(request)
            answer = tunnels.read_message(tunnel.receive)
        except OSError as error:
            raise GroupUnavailable(f"the pod of rank {rank} was lost: {error}") from None
        if "refused" in answer:
            raise Error(f"on rank {rank}, {answer['refused']}")
    except BaseException:
        tunnel.close()
        raise
    tunnel.reply = answer["reply"]
    return tunnel
