"""`run`: sends a folder to a warm group, and runs a command in it on every rank."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from kubecollective.client import transfers
from kubecollective.client.call_queue import CallQueue
from kubecollective.client.coordinator import CallTransport, CoordinatorClient
from kubecollective.client.group_resource import GroupResource
from kubecollective.client.output import StderrLine, print_line
from kubecollective.client.packing import pack_builtin
from kubecollective.errors import GroupReformed, RankError
from kubecollective.plugin import pull, upload
from kubecollective_worker.contracts.builtin_calls import (
    COMMAND_GRACE_SECONDS,
    BuiltinCall,
    CommandFailed,
)
from kubecollective_worker.contracts.calls import Call

_UNWIND_SECONDS = COMMAND_GRACE_SECONDS + 3


@dataclass(frozen=True)
class Run:
    id: str
    role: str
    command: Sequence[str]
    folder: Path
    timeout: float | None
    #: Within the folder. They are the command's output, and so are not sent.
    pulled: Sequence[Path] = ()

    def pack(self) -> Call:
        """The call that runs the command, with the folder's files."""
        files = upload.gather(self.folder, self.pulled)
        arguments = (list(self.command), transfers.folder_id(self.folder), files, self.id)
        call = pack_builtin(BuiltinCall.RUN_COMMAND, *arguments, timeout=self.timeout)
        return dataclasses.replace(call, unwind_seconds=_UNWIND_SECONDS)


def attached(resource: GroupResource, run: Run, as_json: bool) -> int:
    """Run the command, pull its files, and return the exit code of the first rank to fail, or 0."""
    coordinator, call = CoordinatorClient(resource), run.pack()

    def pull_files(stopped_early: bool) -> bool:
        if run.pulled and stopped_early:
            print("Pulling what the command has written. Ctrl-C skips that.", file=sys.stderr)
            pull.wait_for_ranks(coordinator, run.role, _UNWIND_SECONDS)
        return pull.fetch(coordinator, run.role, run.folder, run.pulled)

    try:
        code = _exit_code(coordinator, run.role, call, as_json)
    except (GroupReformed, KeyboardInterrupt, RankError, TimeoutError):
        if coordinator.uid:  # Otherwise the group was never reached.
            pull_files(stopped_early=True)
        raise
    return code if pull_files(stopped_early=bool(code)) else code or 1


def _exit_code(coordinator: CoordinatorClient, role: str, call: Call, as_json: bool) -> int:
    output = functools.partial(_print_json_line, sys.stdout) if as_json else print_line
    with (
        contextlib.closing(CallTransport(coordinator, role, uid="")) as transport,
        contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout),  # for pdb's prompts
    ):
        try:
            CallQueue(transport, None, output).run(call)
        except RankError as error:
            if not isinstance(error.__cause__, CommandFailed):
                raise
            print(f"error: on rank {error.rank}, {error.__cause__}", file=sys.stderr)
            return error.__cause__.code
    return 0


def _print_json_line(file: TextIO, rank: int, line: str) -> None:
    stream = {"stream": "stderr"} if type(line) is StderrLine else {}
    print(json.dumps({"rank": rank, "text": line.rstrip("\r\n"), **stream}), file=file, flush=True)
