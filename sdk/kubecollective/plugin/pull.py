"""`run --pull`: fetches what a command has written, from the pods into the local folder."""

from __future__ import annotations

import contextlib
import operator
import pickle
import sys
from collections.abc import Sequence
from pathlib import Path

from kubecollective.client import transfers
from kubecollective.client.call_queue import CallQueue
from kubecollective.client.coordinator import CallTransport, CoordinatorClient
from kubecollective.errors import Error
from kubecollective_worker.contracts.calls import Call


def wait_for_ranks(coordinator: CoordinatorClient, role: str, seconds: float) -> None:
    """Let a command that is being stopped finish its files, by queueing an empty call behind it."""
    nothing = Call(pickle.dumps((operator.is_, (None,), {})), timeout=seconds, python="")
    with (
        contextlib.closing(CallTransport(coordinator, role, uid="")) as transport,
        contextlib.suppress(Error, TimeoutError),
    ):
        CallQueue(transport, None, None).run(nothing)


def fetch(coordinator: CoordinatorClient, role: str, folder: Path, paths: Sequence[Path]) -> bool:
    """Fetch each path that can be fetched, and return whether all could."""
    complete = True
    for path in paths:
        try:
            # With the dot, a name that begins with a tilde is no home folder.
            source, to = f"./{path}", folder.resolve() / path
            done = transfers.download(coordinator, role, source, to, folder=folder, keep_newer=True)
        except (Error, OSError) as error:
            print(f"error: {path} was not pulled: {error}", file=sys.stderr)
            complete = False
        else:
            print(f"Pulled {path}: {done.files} file{'s' * (done.files != 1)}.", file=sys.stderr)
    return complete
