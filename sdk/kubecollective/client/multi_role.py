"""One step that several roles take together."""

from __future__ import annotations

import dataclasses
import secrets
import threading
from collections.abc import Mapping
from concurrent import futures
from typing import Any

from kubecollective.client.call_queue import CallQueue
from kubecollective.errors import GroupReformed, GroupUnavailable
from kubecollective_worker.contracts.calls import Call

#: After one side fails, the coordinator ends the others. This is for a side that never reached it.
_STRAGGLER_SECONDS = 2.0
#: Two threads must not queue their steps in opposite orders in two lanes.
_queueing = threading.Lock()


def run_together(
    queues: Mapping[str, CallQueue], calls: Mapping[str, Call]
) -> dict[str, list[Any]]:
    step = secrets.token_hex(16)
    sides: dict[str, futures.Future[Any]] = {}
    try:
        with _queueing:
            for role, call in calls.items():
                marked = dataclasses.replace(call, step=step, step_roles=tuple(calls))
                sides[role] = queues[role].submit(marked)
        futures.wait(sides.values(), return_when=futures.FIRST_EXCEPTION)
        futures.wait(sides.values(), _STRAGGLER_SECONDS)
    finally:
        for side in sides.values():
            side.cancel()
    errors = {role: s.exception() for role, s in sides.items() if not s.cancelled()}
    if failed := {role: error for role, error in errors.items() if error}:
        role = min(failed, key=lambda role: _rank_of(failed[role]))
        if isinstance(failed[role], GroupReformed):
            lost = [name for name, error in failed.items() if isinstance(error, GroupReformed)]
            raise GroupReformed(f"role {', '.join(lost)}: {failed[role]}")
        raise failed[role]
    return {role: side.result() for role, side in sides.items()}


def _rank_of(error: BaseException) -> int:
    """Lost state is told only once, so it comes first. A side that was merely ended comes last."""
    return (
        0 if isinstance(error, GroupReformed) else 2 if isinstance(error, GroupUnavailable) else 1
    )
