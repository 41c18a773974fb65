"""The client side of `Group.together`: a multi-role call, made of one call for each role."""

from __future__ import annotations

import dataclasses
import secrets
import threading
from collections.abc import Mapping
from concurrent import futures
from typing import Any

from kubecollective.client import stops
from kubecollective.client.call_queue import CallQueue
from kubecollective.errors import GroupReformed, GroupUnavailable
from kubecollective_worker.contracts.calls import Call

#: When one role's call fails, the coordinator ends the others. A call that never reached the
#: coordinator is cancelled here, after this long.
_CANCEL_AFTER_SECONDS = 2.0
#: Keeps two threads from queueing their calls in opposite orders in two roles' queues.
_submit_lock = threading.Lock()


def run_together(
    queues: Mapping[str, CallQueue], calls: Mapping[str, Call]
) -> dict[str, list[Any]]:
    """Submit each role's call, and return the results by role, or raise the most useful error."""
    call_id = secrets.token_hex(16)
    submitted: dict[str, stops.CallFuture[Any]] = {}
    try:
        with _submit_lock:
            for role, call in calls.items():
                tagged = dataclasses.replace(call, multi_role_id=call_id, roles=tuple(calls))
                submitted[role] = queues[role].submit(tagged)
        stops.wait(submitted.values())
        futures.wait(submitted.values(), _CANCEL_AFTER_SECONDS)
    finally:
        for future in submitted.values():
            future.cancel()
    errors = {role: f.exception() for role, f in submitted.items() if not f.cancelled()}
    if failed := {role: error for role, error in errors.items() if error}:
        role = min(failed, key=lambda role: _error_priority(failed[role]))
        if isinstance(failed[role], GroupReformed):
            lost = [name for name, error in failed.items() if isinstance(error, GroupReformed)]
            raise GroupReformed(f"role {', '.join(lost)}: {failed[role]}")
        raise failed[role]
    return {role: future.result() for role, future in submitted.items()}


def _error_priority(error: BaseException) -> int:
    """Order the roles' errors. The lowest is raised.

    `GroupReformed` is first, because it is reported only once. `GroupUnavailable` is last, because
    a call that was ended by another role's failure raises it.
    """
    return (
        0 if isinstance(error, GroupReformed) else 2 if isinstance(error, GroupUnavailable) else 1
    )
