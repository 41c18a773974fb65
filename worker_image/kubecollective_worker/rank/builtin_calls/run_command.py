"""`kubectl collective run`, on a rank: an ordinary call that starts a command as torchrun would.

The plugin imports this module to name `run_command`, so torch is imported only inside it.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence

from kubecollective_worker.backends.error_text import is_peer_error
from kubecollective_worker.contracts.protocol import MAX_LOG_TAIL
from kubecollective_worker.contracts.ranks import Address
from kubecollective_worker.rank.builtin_calls.folder_sync import File, synchronize
from kubecollective_worker.rank.context import Context

#: Between SIGTERM and SIGKILL, when the run is interrupted or another rank's command fails.
GRACE_SECONDS = 5.0


class CommandFailed(Exception):
    def __init__(self, code: int, peer_error: bool) -> None:
        super().__init__(code, peer_error)
        self.code = code
        #: The command's last words were that a peer had gone.
        self.peer_error = peer_error

    def __str__(self) -> str:
        return f"the command ended with exit code {self.code}"


def run_command(
    ctx: Context, argv: Sequence[str], folder_id: str, files: Mapping[str, File], run_id: str
) -> None:
    from kubecollective_worker import values
    from kubecollective_worker.host import network, rundir
    from kubecollective_worker.host.process import Process
    from kubecollective_worker.rank import torchrun

    folder = rundir.path() / "folders" / folder_id
    if ctx.local_rank == 0:
        synchronize(folder, files)
    with contextlib.ExitStack() as stack:
        offer = None
        if ctx.rank == 0:
            holder = stack.enter_context(network.bound_socket(ctx.seat.host))
            offer = Address(ctx.seat.host, holder.getsockname()[1])
        # This also keeps every rank waiting until its pod's folder is complete.
        offers = values.all_gather(offer, group=ctx.group)
        master = next(address for address in offers if address is not None)
        environment = torchrun.environment(ctx.seat, master, run_id) | {"PWD": str(folder)}
        start = os.fstat(1).st_size
        process = Process(argv, env=environment, cwd=folder)
        stack.callback(process.stop, GRACE_SECONDS)
        code = process.wait()
    if code:
        raise CommandFailed(code, is_peer_error(_output_since(start)))


def _output_since(start: int) -> str:
    """The end of the output. A rank's standard output is a file that it can read."""
    offset = max(start, os.fstat(1).st_size - MAX_LOG_TAIL)
    return os.pread(1, MAX_LOG_TAIL, offset).decode(errors="replace")
