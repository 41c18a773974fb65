"""The operator's HTTP server: /readyz, /healthz and /metrics.

/readyz passes if this replica leads, or could take over. /healthz fails only if a restart would
help: it passes during an outage of the API server, and fails when the API server answers and the
watches still do not. Any response shows that the event loop runs, and if one of the operator's
tasks ends, the process exits.
"""

from __future__ import annotations

import time

import prometheus_client
from aiohttp import web

from kubecollective_operator.controller.election import LeaderElection
from kubecollective_operator.controller.group_index import GroupIndex
from kubecollective_operator.controller.watches import Watches
from kubecollective_operator.model.settings import Settings


async def serve(
    election: LeaderElection, watches: Watches, groups: GroupIndex, settings: Settings
) -> web.AppRunner:
    last_healthy = time.monotonic()

    def unready_reason() -> str:
        if election.error:
            return election.error
        if not watches.started:
            return "the CRD is not installed"
        stale = watches.stale()
        return f"the watch of {' and '.join(stale)} is not up to date" if stale else ""

    async def readyz(_: web.Request) -> web.Response:
        return _probe_response(unready_reason())

    async def healthz(_: web.Request) -> web.Response:
        nonlocal last_healthy
        if election.error or not watches.started or not watches.stale():
            last_healthy = time.monotonic()
        overdue = time.monotonic() - last_healthy > 2 * settings.watch_seconds
        return _probe_response(unready_reason() if overdue else "")

    async def metrics(_: web.Request) -> web.Response:
        groups.publish_metrics(election.is_leader)
        content = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=prometheus_client.generate_latest(), headers=content)

    app = web.Application()
    app.add_routes(
        [web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/metrics", metrics)]
    )
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, port=settings.port).start()
    return runner


def _probe_response(error: str) -> web.Response:
    return web.Response(status=503 if error else 200, text=error or "ok")
