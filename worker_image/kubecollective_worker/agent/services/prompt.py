"""Joins a client to the debugger of a rank that waits at a prompt."""

from __future__ import annotations

import socket

from kubecollective_worker.agent.services.base import Arguments, Connection, ServedRank
from kubecollective_worker.agent.services.relay import relay
from kubecollective_worker.host import prompt_sockets


def serve(connection: Connection, arguments: Arguments, rank: ServedRank) -> None:
    """If the rank does not wait, the connection just ends, as it does when the rank goes on."""
    connection.confirm()
    for path in prompt_sockets.of_rank(rank.info.rank):
        with socket.socket(socket.AF_UNIX) as debugger:
            if debugger.connect_ex(str(path)) == 0:
                relay(connection, debugger)
                return
