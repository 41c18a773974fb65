"""Passes the connections to a local port on to a port in a rank's pod, each in its own tunnel."""

from __future__ import annotations

import contextlib
import errno
import operator
import os
import selectors
import socket
import sys
import threading
from collections.abc import Iterator

from kubecollective.client.coordinator import CoordinatorClient
from kubecollective.client.tunnels import Tunnel, open_tunnel
from kubecollective.errors import Error
from kubecollective_worker.contracts.tunnels import CHUNK_BYTES, OPEN_SECONDS

_HOST = "127.0.0.1"
_LAST_PORT = 65535


@contextlib.contextmanager
def forward(
    coordinator: CoordinatorClient, role: str, rank: int, port: int, local_port: int
) -> Iterator[str]:
    """Listen until the block ends, and yield the URL. A `local_port` of 0 is any free one."""
    rank, port, local_port = map(operator.index, (rank, port, local_port))
    if not 0 < port <= _LAST_PORT:
        raise ValueError(f"the port must be from 1 to {_LAST_PORT}, not {port}")
    if not 0 <= local_port <= _LAST_PORT:
        raise ValueError(f"the local port must be from 0 to {_LAST_PORT}, not {local_port}")
    if local_port == port and hasattr(coordinator.locator, "folder"):
        raise ValueError(
            f"the group runs on this host, so its port is already at http://{_HOST}:{port}. To "
            "forward it all the same, choose another local port"
        )
    with _listen(local_port) as listener:
        open_tunnel(coordinator, role, rank, "layout", {}).close()  # A wrong rank fails here.
        forwarder = _Forwarder(listener, coordinator, role, rank, port)
        try:
            yield f"http://{_HOST}:{listener.getsockname()[1]}"
        finally:
            forwarder.close()


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((_HOST, port), backlog=socket.SOMAXCONN)
    except OSError as error:
        why = os.strerror(error.errno or errno.EINVAL)
        raise Error(f"cannot listen on {_HOST}:{port}: {why}. Choose another local port") from None


class _Forwarder:
    def __init__(
        self,
        listener: socket.socket,
        coordinator: CoordinatorClient,
        role: str,
        rank: int,
        port: int,
    ) -> None:
        self._listener, self._target, self._port = listener, (coordinator, role, rank), port
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._open: dict[socket.socket, Tunnel] = {}
        #: A browser tries again and again, and the same error is worth one line.
        self._last_error = ""
        self._wakeup, self._waker = socket.socketpair()
        self._accepting = threading.Thread(target=self._accept, daemon=True)
        self._accepting.start()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            for connection, tunnel in self._open.items():
                _abort(connection, tunnel)
        self._waker.close()
        self._accepting.join()

    def _accept(self) -> None:
        self._listener.setblocking(False)
        with self._wakeup, selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            selector.register(self._wakeup, selectors.EVENT_READ)
            while selector.select() and not self._closed.is_set():
                try:
                    connection, _ = self._listener.accept()
                except OSError:  # The peer has given up, or no descriptor is free just now.
                    self._closed.wait(0.1)
                else:
                    threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection:
            try:
                tunnel = open_tunnel(*self._target, "port", {"port": self._port}, OPEN_SECONDS)
            except (Error, OSError) as error:
                self._report(str(error))
                return
            self._report("")
            with tunnel:
                with self._lock:
                    if self._closed.is_set():
                        return
                    self._open[connection] = tunnel
                _copy_both_ways(connection, tunnel)
                with self._lock:
                    del self._open[connection]

    def _report(self, error: str) -> None:
        with self._lock:
            if error not in ("", self._last_error) and not self._closed.is_set():
                print(f"A connection was not forwarded: {error}", file=sys.stderr, flush=True)
            self._last_error = error


def _copy_both_ways(connection: socket.socket, tunnel: Tunnel) -> None:
    def send() -> None:
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := connection.recv(CHUNK_BYTES):
                tunnel.send(data)
            tunnel.half_close()
        except OSError:
            _abort(connection, tunnel)

    connection.setblocking(True)
    sending = threading.Thread(target=send, daemon=True)
    sending.start()
    try:
        while data := tunnel.receive():
            connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
    except OSError:
        _abort(connection, tunnel)
    sending.join()


def _abort(connection: socket.socket, tunnel: Tunnel) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    tunnel.close()
