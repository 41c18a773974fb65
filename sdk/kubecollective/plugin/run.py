"""`run`: sends a folder to a warm group, and runs a command in it on every rank."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

from kubecollective.client.call_queue import CallQueue
from kubecollective.client.coordinator import CallTransport, CoordinatorClient
from kubecollective.client.group_resource import GroupResource
from kubecollective.client.output import StderrLine, print_line
from kubecollective.client.packing import pack_builtin
from kubecollective.errors import RankError
from kubecollective.plugin import upload
from kubecollective_worker.contracts.builtin_calls import (
    COMMAND_GRACE_SECONDS,
    BuiltinCall,
    CommandFailed,
)
from kubecollective_worker.contracts.calls import Call


def pack(command: Sequence[str], folder: Path, run_id: str, timeout: float | None) -> Call:
    """The call that runs the command, with the folder's files."""
    arguments = (list(command), _folder_id(folder), upload.gather(folder), run_id)
    call = pack_builtin(BuiltinCall.RUN_COMMAND, *arguments, timeout=timeout)
    return dataclasses.replace(call, unwind_seconds=COMMAND_GRACE_SECONDS + 3)


def run(resource: GroupResource, role: str, call: Call, as_json: bool) -> int:
    """Run a command on a role's ranks. Returns the exit code of the first to fail, or 0."""
    transport = CallTransport(CoordinatorClient(resource), role, uid="")
    try:
        CallQueue(transport, None, _print_json_line if as_json else print_line).run(call)
    except RankError as error:
        if not isinstance(error.__cause__, CommandFailed):
            raise
        print(f"error: on rank {error.rank}, {error.__cause__}", file=sys.stderr)
        return error.__cause__.code
    finally:
        transport.close()
    return 0


def _folder_id(folder: Path) -> str:
    """The name of this folder's copy in the pods. Each folder of each machine has its own."""
    place = os.fsencode(f"{socket.gethostname()}:{folder.resolve()}")
    return hashlib.sha256(place).hexdigest()[:16]


def _print_json_line(rank: int, line: str) -> None:
    stream = {"stream": "stderr"} if type(line) is StderrLine else {}
    print(json.dumps({"rank": rank, "text": line.rstrip("\r\n"), **stream}), flush=True)
