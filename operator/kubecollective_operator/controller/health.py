"""The operator's probes and its metrics page.

Ready means that this replica does its job, or could take over. Live means that a restart would not
help: so it stays true through an outage of the API server, and turns false when the API server
answers and the watches still do not. Any answer shows that the event loop runs, and if one of the
operator's tasks ends, so does the process.
"""

from __future__ import annotations

import time

import prometheus_client
from aiohttp import web

from kubecollective_operator.controller.election import Election
from kubecollective_operator.controller.group_index import GroupIndex
from kubecollective_operator.controller.watches import Watches
from kubecollective_operator.model.settings import Settings


async def serve(
    election: Election, watches: Watches, census: GroupIndex, settings: Settings
) -> web.AppRunner:
    excused_at = time.monotonic()

    def unready() -> str:
        if election.trouble:
            return election.trouble
        if not watches.started:
            return "the CRD is not installed"
        behind = watches.behind()
        return f"the watch of {' and '.join(behind)} is not up to date" if behind else ""

    async def readyz(_: web.Request) -> web.Response:
        return _verdict(unready())

    async def healthz(_: web.Request) -> web.Response:
        nonlocal excused_at
        if election.trouble or not watches.started or not watches.behind():
            excused_at = time.monotonic()
        overdue = time.monotonic() - excused_at > 2 * settings.watch_seconds
        return _verdict(unready() if overdue else "")

    async def metrics(_: web.Request) -> web.Response:
        census.publish(election.is_leader)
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


def _verdict(trouble: str) -> web.Response:
    return web.Response(status=503 if trouble else 200, text=trouble or "ok")
