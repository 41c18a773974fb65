"""What a service is given."""

from __future__ import annotations

import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kubecollective_worker.contracts.ranks import Address, RankInfo
from kubecollective_worker.contracts.tunnels import encode_message
from kubecollective_worker.rank import torchrun

Arguments = Mapping[str, Any]


class Connection(socket.socket):
    """A blocking socket to the client. It reads as ended once the client half-closes or is gone."""

    confirmed = False

    def confirm(self, **reply: Any) -> None:
        """Let the client's `open_tunnel` return. Call it once, before reading or sending."""
        self.confirmed = True
        self.sendall(encode_message({"reply": reply}))


@dataclass(frozen=True)
class ServedRank:
    """The rank that a tunnel leads to, as it was when the tunnel opened."""

    info: RankInfo
    #: The actor, or the subreaper above a job's command. None while the rank has no process.
    pid: int | None
    runs_job: bool
    #: The working folder, in which its calls or its job's command start.
    folder: Path
    #: `host:port` of its world's store, or "" before the rendezvous.
    master: str

    def environment(self) -> dict[str, str]:
        """The variables that a command of this rank gets."""
        host, _, port = self.master.rpartition(":")
        return torchrun.environment(self.info, Address(host.strip("[]"), int(port or 0)), "")


#: Runs in a thread of its own, and the tunnel ends when it returns. Before `confirm`, it may raise
#: `contracts.tunnels.Refused`. It shares the GIL with the heartbeat, so it should mostly wait.
Service = Callable[[Connection, Arguments, ServedRank], None]
