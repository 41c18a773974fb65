"""An administrator's client of the simulation's API server. kubectl is too slow for thousands."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from typing import Any

import aiohttp

from hack.cluster.layout import API_PORT
from hack.simulation.control_plane import ControlPlane

Json = dict[str, Any]


class RequestFailed(Exception):
    pass


class Api:
    def __init__(self, plane: ControlPlane) -> None:
        self.session = aiohttp.ClientSession(
            f"https://127.0.0.1:{API_PORT}",
            connector=aiohttp.TCPConnector(ssl=plane.trust),
            headers={"Authorization": f"Bearer {plane.admin_token}"},
            timeout=aiohttp.ClientTimeout(),
            read_bufsize=2**20,
        )

    async def call(self, method: str, path: str, body: object = None) -> Json:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        request = self.session.request(method, path, json=body, headers={"Content-Type": kind})
        async with request as response:
            if not response.ok:
                raise RequestFailed(f"{method} {path}: {await response.text()}")
            return dict(await response.json())

    async def watch(self, path: str) -> AsyncIterator[tuple[str, Json]]:
        """Events for ever. After a break, each object that exists is ADDED again."""
        while True:
            with contextlib.suppress(aiohttp.ClientError):
                async with self.session.get(f"{path}?watch=1&resourceVersion=0") as response:
                    async for line in response.content:
                        if not response.ok or (event := json.loads(line))["type"] == "ERROR":
                            break
                        yield event["type"], event["object"]
            await asyncio.sleep(0.2)
