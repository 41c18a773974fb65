"""The route behind `group.install`."""

from __future__ import annotations

import asyncio

from aiohttp import web

from kubecollective_worker.contracts.packages import INSTALL_PATH
from kubecollective_worker.coordinator.packages import ChangeFailed, GroupPackages

#: How long an answer waits for the operator to store the new pins.
_STORE_SECONDS = 10.0
_POLL_SECONDS = 0.02


def add_routes(app: web.Application, packages: GroupPackages) -> None:
    async def install(request: web.Request) -> web.Response:
        """A client that leaves cancels this, and so the change, unless the pods have switched."""
        try:
            await packages.add(tuple(request.query.get("requirements", "").split("\n")))
        except ChangeFailed as failed:
            return web.json_response({"failure": str(failed)})
        pins = sorted({pin for role in packages.lock.roles for pin in role.pins})
        clock = asyncio.get_running_loop().time
        deadline = clock() + _STORE_SECONDS
        while not packages.is_stored and clock() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        return web.json_response({"pins": pins, "stored": packages.is_stored})

    app.add_routes([web.post(INSTALL_PATH, install)])
