"""Says which rank it is, and sends back what it gets: a check of the whole way to a pod."""

from __future__ import annotations

from kubecollective_worker.agent.services.base import Arguments, Connection, ServedRank
from kubecollective_worker.contracts.tunnels import CHUNK_BYTES


def serve(connection: Connection, arguments: Arguments, rank: ServedRank) -> None:
    connection.confirm(rank=rank.info.rank, pid=rank.pid, folder=str(rank.folder))
    while data := connection.recv(CHUNK_BYTES):
        connection.sendall(data)
