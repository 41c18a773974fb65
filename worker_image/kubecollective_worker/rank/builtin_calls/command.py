"""`kubectl collective run`, on a rank: starts a command as torchrun would, and waits for it."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Mapping, Sequence

from kubecollective_worker import values
from kubecollective_worker.contracts.builtin_calls import COMMAND_GRACE_SECONDS, CommandFailed, File
from kubecollective_worker.contracts.heartbeat import RankExit
from kubecollective_worker.contracts.protocol import MAX_LOG_TAIL
from kubecollective_worker.contracts.ranks import Address
from kubecollective_worker.contracts.streams import unmarked
from kubecollective_worker.host import network, rundir
from kubecollective_worker.rank import exit_fault, torchrun
from kubecollective_worker.rank.builtin_calls.folder_sync import synchronize
from kubecollective_worker.rank.context import Context
from kubecollective_worker.rank.preload.starter import Command, Starter

_starter = functools.cache(Starter)


def run_command(
    ctx: Context, argv: Sequence[str], folder_id: str, files: Mapping[str, File], run_id: str
) -> None:
    folder = rundir.sent_folder(folder_id)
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
        environment |= torchrun.world_guards(ctx.seat, argv)
        start = os.fstat(1).st_size
        rundir.forget_rank(ctx.rank)
        command = Command(tuple(argv), environment, folder)
        if ctx.seat.preload:
            process = _starter(ctx.local_rank).start(command)
            stack.callback(_starter(ctx.local_rank).prepare)
        else:
            process = command.start()
        stack.callback(process.stop, COMMAND_GRACE_SECONDS)
        code = process.wait()
    if code:
        exit = RankExit(ctx.rank, process.pid, time.time(), code, log_tail=_output_since(start))
        exit = exit_fault.explain(exit, exit_fault.recent_notes(ctx.rank, exit.time))
        raise CommandFailed(code, exit_fault.seems_a_victim(exit))


def _output_since(start: int) -> str:
    """The end of the output. A rank's standard output is a file that it can read."""
    offset = max(start, os.fstat(1).st_size - MAX_LOG_TAIL)
    return unmarked(os.pread(1, MAX_LOG_TAIL, offset)).decode(errors="replace")
