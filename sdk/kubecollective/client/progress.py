"""Reads the ranks' live progress from the coordinator."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

from kubecollective.client.coordinator import CoordinatorClient
from kubecollective_worker.contracts import websocket

_SECONDS = 30.0


@dataclass(frozen=True)
class RankProgress:
    """One rank's training, about a second ago. What is not known yet is None."""

    role: str
    rank: int
    pod: str
    node: str
    #: The steps that are done.
    step: int | None = None
    #: The median time of its latest steps.
    step_seconds: float | None = None
    #: For how long in such a step it waits for a slower rank.
    waiting_seconds: float | None = None
    seconds_since_step: float | None = None
    #: In bytes: its process's resident memory, and what torch has reserved on its GPU.
    memory: int | None = None
    gpu_memory: int | None = None
    #: Whether it is the rank that the others wait for.
    straggler: bool = False


def read(
    coordinator: CoordinatorClient, role: str, timeout: float = _SECONDS
) -> list[RankProgress]:
    """Return the ranks of one role, or with "" those of all, in order."""
    known = {field.name for field in fields(RankProgress)}
    answer: dict[str, Any] = coordinator.request("GET", websocket.PROGRESS_PATH, role, timeout)
    return [
        RankProgress(each["role"], **{name: value for name, value in rank.items() if name in known})
        for each in answer["roles"]
        for rank in each["ranks"]
    ]
