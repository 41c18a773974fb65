"""Joins a client to a server that listens on the pod's loopback address."""

from __future__ import annotations

import socket

from kubecollective_worker.agent.services.base import Arguments, Connection, ServedRank
from kubecollective_worker.agent.services.relay import relay
from kubecollective_worker.contracts.tunnels import OPEN_SECONDS, Refused


def serve(connection: Connection, arguments: Arguments, rank: ServedRank) -> None:
    with _connect(int(arguments["port"])) as server:
        server.settimeout(None)
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.confirm()
        relay(connection, server)


def _connect(port: int) -> socket.socket:
    errors = []
    for host in ("127.0.0.1", "::1"):
        try:
            return socket.create_connection((host, port), OPEN_SECONDS)
        except OSError as error:
            errors.append(error)
    raise Refused(f"nothing answers on localhost:{port} ({errors[0].strerror or errors[0]})")
