"""The operator's probes."""

from __future__ import annotations

import asyncio

from aiohttp import web

PORT = 8080


async def serve(ready: asyncio.Event) -> web.AppRunner:
    """Any answer shows that the event loop runs. If a worker or kopf ends, so does the process."""

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def readyz(_: web.Request) -> web.Response:
        return web.Response(text="ok") if ready.is_set() else web.Response(status=503)

    app = web.Application()
    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, port=PORT).start()
    return runner
