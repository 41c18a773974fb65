"""A coordinator of an earlier release has only the route of attached calls."""

import asyncio

import pytest
from aiohttp import test_utils, web

from kubecollective.client.locator import FixedLocator
from kubecollective.errors import GroupUnavailable
from kubecollective.plugin import detached
from kubecollective.plugin.run import Run
from kubecollective_worker.coordinator import call_routes


def test_an_earlier_coordinator_refuses_a_detached_run_and_runs_nothing(tmp_path):
    async def start():
        app, asked_roles = web.Application(), []
        call_routes.add_routes(app, asked_roles.append)
        async with test_utils.TestServer(app) as server:
            group = FixedLocator("old", "default", f"{server.host}:{server.port}", "token")
            run = Run("a1", "worker", ["true"], tmp_path, None)
            with pytest.raises(GroupUnavailable, match="runs an earlier release"):
                await asyncio.to_thread(detached.start, group, run)
        return asked_roles

    assert asyncio.run(start()) == []
