"""Runs the function that a client has given to `on_formed`. The sequencer decides when."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

from kubecollective_worker.rank.context import Context


def run_on_formed(ctx: Context, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Its value is dropped, so a function that returns its model does not send that anywhere."""
    if inspect.iscoroutine(value := function(ctx, *args, **kwargs)):
        asyncio.run(value)
