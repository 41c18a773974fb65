"""Copies a tunnel's bytes in two threads, so that gigabytes never hold up the event loop."""

from __future__ import annotations

import contextlib
import select
import socket
import threading
from collections.abc import Callable

from kubecollective_worker.contracts.tunnels import (
    CHUNK_BYTES,
    END,
    KEEPALIVE,
    LENGTH,
    read_exactly,
)

_KEEPALIVE_SECONDS = 15.0
#: Linux has sent a packet so often after about a minute. It would go on for a quarter of an hour.
_MOST_RETRIES = 8


class TunnelCopy:
    """Owns both blocking sockets. The client's carries frames, and the pod's plain bytes."""

    def __init__(self, client: socket.socket, pod: socket.socket) -> None:
        self.ended = False
        self._client, self._pod = client, pod
        threading.Thread(target=self._run, name="tunnel", daemon=True).start()

    def _run(self) -> None:
        to_client = threading.Thread(target=self._or_abort, args=(self._to_client,), daemon=True)
        try:
            to_client.start()
            self._or_abort(self._to_pod)
            to_client.join()
        finally:
            self._client.close()
            self._pod.close()
            self.ended = True

    def _or_abort(self, copy: Callable[[], None]) -> None:
        try:
            copy()
        except OSError:
            for connection in (self._client, self._pod):
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def _to_pod(self) -> None:
        """Runs until the client closes, so that it has read all that was meant for it."""
        buffer = memoryview(bytearray(CHUNK_BYTES))
        while True:
            (left,) = LENGTH.unpack(read_exactly(self._client.recv, LENGTH.size))
            if left == END:
                with contextlib.suppress(OSError):
                    self._pod.shutdown(socket.SHUT_WR)
            while left > 0:
                if not (size := self._client.recv_into(buffer[:left])):
                    raise ConnectionError
                left -= size
                self._pod.sendall(buffer[:size])

    def _to_client(self) -> None:
        frame = memoryview(bytearray(LENGTH.size + CHUNK_BYTES))
        readable = select.poll()
        readable.register(self._pod, select.POLLIN)
        size = KEEPALIVE
        while size != END:
            has_data = readable.poll(_KEEPALIVE_SECONDS * 1000)
            if not has_data and any(map(_has_vanished, (self._client, self._pod))):
                raise TimeoutError
            size = self._pod.recv_into(frame[LENGTH.size :]) if has_data else KEEPALIVE
            LENGTH.pack_into(frame, 0, size)
            self._client.sendall(frame[: LENGTH.size + max(size, 0)])


def _has_vanished(connection: socket.socket) -> bool:
    """Whether the peer has stopped acknowledging what is sent to it, as when its node is lost.

    TCP's keepalive only covers a connection with nothing to send, and TCP_USER_TIMEOUT would also
    end one whose peer is merely not reading.
    """
    _, _, retransmits, probes = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 4)
    return max(retransmits, probes) >= _MOST_RETRIES
