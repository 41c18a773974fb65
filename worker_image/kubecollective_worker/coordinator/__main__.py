"""Starts the coordinator beside the Ray head."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import signal
import time
from pathlib import Path

import ray
from aiohttp import web

from kubecollective_worker.contracts.protocol import PORT
from kubecollective_worker.coordinator.coordinator import Coordinator
from kubecollective_worker.coordinator.ray_runtime import RayRuntime
from kubecollective_worker.coordinator.server import application
from kubecollective_worker.host import rundir


def _connect() -> None:
    """Join Ray as a driver. Wait for the head's raylet first, since Ray retries only slowly."""
    temp_dir = os.environ.get("RAY_TMPDIR", "/tmp")
    while not Path(temp_dir, "ray/session_latest/sockets/raylet").exists():
        time.sleep(0.05)
    ray.init(address=os.environ["RAY_ADDRESS"], log_to_driver=False, logging_level=logging.WARNING)


async def _serve() -> None:
    runtime = RayRuntime()
    coordinator = Coordinator(runtime)
    app = application(coordinator, os.environ["RAY_AUTH_TOKEN"])
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    port = int(os.environ.get("KUBECOLLECTIVE_PORT", PORT))
    host = os.environ.get("KUBECOLLECTIVE_HOST")  # None for every interface
    await web.TCPSite(runner, host, port, reuse_address=True).start()

    loop = asyncio.get_running_loop()
    stopping = asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, stopping.set)
    connecting = asyncio.ensure_future(asyncio.to_thread(_connect))
    stopped = asyncio.ensure_future(stopping.wait())
    await asyncio.wait([connecting, stopped], return_when=asyncio.FIRST_COMPLETED)
    if connecting.done():
        connecting.result()
        runtime.connected.set()
        with contextlib.closing(rundir.delay_shutdown()):
            await stopped
            await coordinator.stop()
    # Ray's own exit handlers would wait for a head that is stopping too.
    os._exit(0)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    asyncio.run(_serve())
