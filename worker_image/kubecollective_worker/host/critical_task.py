"""Background tasks whose failure exits the process, which would otherwise look healthy but idle."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Coroutine
from typing import Any


def critical_task(coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Start a task. If it raises, the process exits, and the group recovers from that."""
    task = asyncio.create_task(coroutine)
    task.add_done_callback(_exit_on_error)
    return task


def _exit_on_error(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and task.exception():
        logging.getLogger(__name__).critical("A critical task failed", exc_info=task.exception())
        os._exit(1)
