"""`kubectl collective debug`: shows the prompts of the ranks that wait at a breakpoint."""

from __future__ import annotations

import contextlib
import time

from kubecollective.client.coordinator import CoordinatorClient
from kubecollective.client.prompts import Prompts
from kubecollective.client.stops import Stop, Stops
from kubecollective.errors import Error
from kubecollective_worker.contracts.debugger import PROMPTS_PATH
from kubecollective_worker.contracts.ranks import name_ranks

#: How long to look for a rank that stops, as at the next pass of a loop.
_LOOK_SECONDS = 2.0
_POLL_SECONDS = 0.2
_REQUEST_SECONDS = 10.0


def attach(coordinator: CoordinatorClient, role: str, rank: int | None) -> None:
    """Return when no such rank waits any longer, or the input has ended."""
    stops = Stops(_look(coordinator, role, rank))
    if not stops:
        raise Error(_nobody_waits(coordinator, role, rank))
    prompts = Prompts([stops], over=lambda: False)
    while stops:
        prompts.show_next()
        if prompts.input_ended:
            return
        if not stops:
            time.sleep(_POLL_SECONDS)  # The coordinator has yet to hear that the rank went on.
            with contextlib.suppress(Error, TimeoutError):  # The job may have ended.
                stops.extend(_look(coordinator, role, rank))


def _look(coordinator: CoordinatorClient, role: str, rank: int | None) -> list[Stop]:
    deadline = time.monotonic() + _LOOK_SECONDS
    while True:
        found = [stop for stop in _waiting(coordinator, role) if rank in (None, stop.rank)]
        if found or time.monotonic() >= deadline:
            return found
        time.sleep(_POLL_SECONDS)


def _waiting(coordinator: CoordinatorClient, role: str) -> list[Stop]:
    answer = coordinator.request("GET", PROMPTS_PATH, role, _REQUEST_SECONDS)
    return [Stop(coordinator, each["role"], each["rank"]) for each in answer["prompts"]]


def _nobody_waits(coordinator: CoordinatorClient, role: str, rank: int | None) -> str:
    if rank is not None and (others := {stop.rank for stop in _waiting(coordinator, role)}):
        return f"rank {rank} is not at a breakpoint. Try {name_ranks(others)}"
    return (
        f"no rank of group {coordinator.locator.name} is at a breakpoint. Call breakpoint() in "
        "your code, or see where the ranks are with: kubectl collective stacks"
    )
