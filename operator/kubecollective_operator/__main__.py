"""Runs one replica of the operator, until it is told to stop."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import os
import signal
import sys

from kubecollective_operator.kube.login import Login
from kubecollective_operator.model.settings import Settings
from kubecollective_operator.replica import Replica
from kubecollective_operator.telemetry import logs


async def run(settings: Settings) -> None:
    replica = asyncio.create_task(Replica(await Login.find(), settings).run())
    for stop in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(stop, replica.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await replica


if __name__ == "__main__":
    installed = Settings.from_environment(os.environ)
    logs.configure(installed.log_level)
    # Parsed JSON has no cycles, yet by default each few objects start a search for them.
    gc.freeze()
    gc.set_threshold(50_000, 5, 5)
    try:
        asyncio.run(run(installed))
    except Exception:
        logging.getLogger("kubecollective_operator").critical("Stopping", exc_info=True)
        sys.exit(1)
