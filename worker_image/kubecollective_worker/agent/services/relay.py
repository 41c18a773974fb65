"""Copies bytes between two sockets, in both directions."""

from __future__ import annotations

import contextlib
import socket
import threading

from kubecollective_worker.contracts.tunnels import CHUNK_BYTES


def relay(first: socket.socket, second: socket.socket) -> None:
    """Return once both directions have ended. A half-close is passed on. An error ends both."""
    back = threading.Thread(target=_copy, args=(second, first), name="tunnel", daemon=True)
    back.start()
    _copy(first, second)
    back.join()


def _copy(source: socket.socket, target: socket.socket) -> None:
    try:
        while data := source.recv(CHUNK_BYTES):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)
    except OSError:
        for each in (source, target):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
