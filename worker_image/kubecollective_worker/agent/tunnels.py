"""The pod's end of a tunnel: connects to the coordinator, and runs a service in a thread."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import socket
import threading
import time
from pathlib import Path

from kubecollective_worker.agent.rank_monitor import RankMonitor
from kubecollective_worker.agent.services import SERVICES
from kubecollective_worker.agent.services.base import Connection, ServedRank
from kubecollective_worker.contracts import tunnels
from kubecollective_worker.contracts.ranks import RankInfo

#: After a service has returned, how long a client that goes on sending has to read the rest.
_LINGER_SECONDS = 5.0

_log = logging.getLogger(__name__)


async def open_tunnel(
    ticket: str, info: RankInfo, master: str, monitor: RankMonitor | None
) -> None:
    """Returns once the coordinator has this pod's connection."""
    pid = monitor.pid if monitor and not monitor.exit else None
    rank = ServedRank(info, pid, bool(monitor and monitor.job), Path.cwd(), master)
    connection = await asyncio.to_thread(_connect, ticket)
    threading.Thread(target=serve, args=(connection, rank), name="tunnel", daemon=True).start()


def _connect(ticket: str) -> Connection:
    host, _, port = os.environ["KUBECOLLECTIVE_COORDINATOR"].rpartition(":")
    with socket.create_connection((host.strip("[]"), int(port)), tunnels.OPEN_SECONDS) as sock:
        tunnels.tune(sock)
        sock.sendall(
            f"GET {tunnels.POD_PATH}?ticket={ticket} HTTP/1.1\r\nHost: coordinator\r\n"
            f"Authorization: Bearer {os.environ['RAY_AUTH_TOKEN']}\r\n"
            f"{tunnels.UPGRADE_HEADERS}\r\n".encode()
        )
        response = b""
        while not response.endswith(b"\r\n\r\n"):  # The client's bytes follow at once.
            response += tunnels.read_exactly(sock.recv, 1)
        if not response.startswith(b"HTTP/1.1 101"):
            raise ConnectionError(f"the coordinator answered {response.splitlines()[0]!r}")
        connection = Connection(fileno=sock.detach())
    connection.setblocking(True)
    return connection


def serve(connection: Connection, rank: ServedRank) -> None:
    """Run the service that the client asks for, and close the connection."""
    with connection, contextlib.suppress(OSError):
        request = tunnels.read_message(connection.recv)
        try:
            if request["service"] not in SERVICES:
                raise tunnels.Refused(
                    "the group runs an earlier release, until its pods are replaced"
                )
            SERVICES[request["service"]](connection, request["arguments"], rank)
        except Exception as error:
            expected = isinstance(error, tunnels.Refused | OSError)
            if not expected:
                _log.exception("A service of rank %d has failed", rank.info.rank)
            if not connection.confirmed:
                why = str(error) if expected else f"the service has failed: {error!r}"
                connection.sendall(tunnels.encode_message({"refused": why}))
        _linger(connection)


def _linger(connection: Connection) -> None:
    """Closing with unread bytes would reset the connection, and lose what was sent last."""
    connection.shutdown(socket.SHUT_WR)
    deadline = time.monotonic() + _LINGER_SECONDS
    while (left := deadline - time.monotonic()) > 0:
        connection.settimeout(left)
        if not connection.recv(tunnels.CHUNK_BYTES):
            return
