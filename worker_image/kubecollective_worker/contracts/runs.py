"""A detached run: a `kubectl collective run` that the coordinator holds, and not a connection.

    START_PATH    a WebSocket as that of calls. It takes one CALL, and answers once that is queued
    OUTPUT_PATH   a WebSocket that sends the kept output as OUTPUTS, and then a RUN. With `follow`
                  it goes on with both, until a RUN says that the run has ended
    STOP_PATH     a POST, which answers with the report once the ranks have stopped

All take `role`. START_PATH also takes the run's `id`, and its `command` as text for people.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

START_PATH = "/v1/runs/start"
OUTPUT_PATH = "/v1/runs/output"
STOP_PATH = "/v1/runs/stop"

#: A message with the role's latest `RunReport` as `run`, or with None if it has had no run.
RUN = "run"
#: How much of a command is shown.
MAX_COMMAND = 200


class RunState(str, Enum):
    QUEUED = "Queued"
    RUNNING = "Running"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"
    TIMED_OUT = "TimedOut"
    STOPPED = "Stopped"
    #: Its coordinator is gone, and has not reported its end. Only the operator says this.
    LOST = "Lost"


@dataclass(frozen=True)
class RunReport:
    role: str
    id: str
    command: str
    #: The value of a `RunState`.
    state: str
    #: When it was queued, and then when it began to run.
    began: float
    ended: float = 0.0
    #: The rest is for a run that has failed or timed out.
    message: str = ""
    rank: int | None = None
    exit_code: int | None = None
    log_tail: str = ""
