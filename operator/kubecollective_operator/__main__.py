"""The operator's entry point: runs one replica until SIGTERM or SIGINT."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import os
import signal
import sys

from kubecollective_operator.kube.credentials import ApiCredentials
from kubecollective_operator.model.settings import Settings
from kubecollective_operator.replica import Replica
from kubecollective_operator.telemetry import logs


async def run(settings: Settings) -> None:
    replica = asyncio.create_task(Replica(await ApiCredentials.find(), settings).run())
    for stop in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(stop, replica.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await replica


if __name__ == "__main__":
    settings = Settings.from_environment(os.environ)
    logs.configure(settings.log_level)
    # Collect garbage less often: parsed JSON has no reference cycles, yet by default every few
    # hundred objects start a search for them.
    gc.freeze()
    gc.set_threshold(50_000, 5, 5)
    try:
        asyncio.run(run(settings))
    except Exception:
        logging.getLogger("kubecollective_operator").critical("Stopping", exc_info=True)
        sys.exit(1)
