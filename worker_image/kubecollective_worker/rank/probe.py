"""Serves the agent's requests on a Unix socket, while the main thread works or is blocked."""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import socket
import threading
from collections.abc import Callable, Mapping

from kubecollective_worker.host import rundir
from kubecollective_worker.process_groups import joining, progress, timeouts
from kubecollective_worker.rank import stack
from kubecollective_worker.rank.training import sampler, tracker
from kubecollective_worker.rank.training.profiler import ProfileError

Handlers = Mapping[str, Callable[..., object]]


def serve(extra: Handlers) -> None:
    """Start serving. A request is a line of JSON: its handler's name, then its arguments."""
    pending = extra.get("pending", progress.pending)
    handlers: Handlers = {
        "progress": lambda: _progress(pending()),
        "stack": _stack,
        "sample": lambda seconds: {"result": sampler.sample(seconds)},
        "profile": _profile,
        "environment": lambda: dict(os.environ),
        **extra,
    }
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    dump = os.open(rundir.process_file(os.getpid(), "stack"), flags, 0o600)
    faulthandler.register(stack.DUMP_SIGNAL, dump, all_threads=True)
    path = rundir.process_file(os.getpid(), "sock")
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    listener.listen(1024)
    threading.Thread(
        target=_listen, args=(listener, handlers), name="kubecollective-probe", daemon=True
    ).start()


def _progress(pending: object) -> dict[str, object]:
    steps = tracker.of_process()
    steps.poll()
    # If steps are not counted, nobody can tell that the rank is idle.
    begun = sum(progress.entered(progress.groups()).values()) if steps.on else None
    lifted = timeouts.own_seconds() if pending else {}
    return {"pending": pending, "lifted": lifted, "begun": begun, **_joins()}


def _profile(seconds: float, patience: float) -> dict[str, str]:
    try:
        return {"result": str(tracker.of_process().profiler.record(seconds, patience))}
    except (ProfileError, OSError, RuntimeError) as error:
        return {"error": str(error)}


def _stack() -> dict[str, object]:
    return {
        "frames": stack.main_thread_frames(),
        "waiting_in": progress.waiting_in(),
        "left": not progress.groups() and progress.has_had_group(),
        **_joins(),
    }


def _joins() -> dict[str, object]:
    join = joining.current()
    return {"join": join and vars(join), "groups_begun": joining.groups_begun()}


def _listen(listener: socket.socket, handlers: Handlers) -> None:
    while True:
        connection, _ = listener.accept()
        # A thread for each request, because joining a link waits for the other ranks.
        threading.Thread(target=_handle, args=(connection, handlers), daemon=True).start()


def _handle(connection: socket.socket, handlers: Handlers) -> None:
    # The agent may have stopped waiting, or the main thread may have destroyed a process group
    # just now. Either way the agent gets no answer, and asks again later.
    with connection, contextlib.suppress(Exception), connection.makefile("rb") as lines:
        request, *arguments = json.loads(lines.readline())
        answer = json.dumps(handlers[request](*arguments)).encode() + b"\n"
        connection.sendall(answer, socket.MSG_NOSIGNAL)
