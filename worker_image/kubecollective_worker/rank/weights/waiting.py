"""Waits for an update's messages, in a way that the end of their link always ends.

If a connection ends in the middle of a message, Gloo never wakes whoever waits for that message,
and nothing can interrupt the wait. The rank would lose its process, and all its state, for the
death of a peer. So on a Gloo link a thread waits, and is left there until Gloo's timeout.
"""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kubecollective_worker import backends
from kubecollective_worker.contracts.errors import LostLink
from kubecollective_worker.process_groups import tracking
from kubecollective_worker.process_groups.ledger import Kind

#: Takes works that have just begun, and returns the function that waits for them.
Watch = Callable[[Sequence[Any]], Callable[[], None]]
#: Gets the error of some works, or None once they have ended well.
_Outcome = queue.SimpleQueue[Exception | None]

_POLL_SECONDS = 0.05


@contextlib.contextmanager
def watching(link: Any) -> Iterator[Watch]:
    ledger = tracking.ledger_of(link)
    if not (ledger and ledger.kind is Kind.LINK and backends.named("gloo").implementations(link)):
        yield lambda works: lambda: _wait_for(works)
        return
    watched: queue.SimpleQueue[tuple[Sequence[Any], _Outcome] | None] = queue.SimpleQueue()

    def watch(works: Sequence[Any]) -> Callable[[], None]:
        watched.put((works, outcome := _Outcome()))
        return lambda: wait(outcome)

    def wait(outcome: _Outcome) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                if error := outcome.get(timeout=_POLL_SECONDS):
                    raise error
                return
            if ledger.lost:
                raise LostLink("a peer is gone: the link ended during an update of weights")

    threading.Thread(target=_serve, args=(link, watched), name="weights", daemon=True).start()
    try:
        yield watch
    finally:
        watched.put(None)


def _serve(link: Any, watched: queue.SimpleQueue[tuple[Sequence[Any], _Outcome] | None]) -> None:
    """Holds `link` until all its works have ended: freeing it waits for Gloo's own threads."""
    for works, outcome in iter(watched.get, None):
        try:
            _wait_for(works)
        except Exception as error:
            outcome.put(error)
        else:
            outcome.put(None)


def _wait_for(works: Sequence[Any]) -> None:
    for work in works:
        work.wait()
