"""The coordinator's HTTP routes. All but the health check need the group's token."""

from __future__ import annotations

import dataclasses
import hmac
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from aiohttp import web

from kubecollective_worker.contracts.debugger import PROMPTS_PATH
from kubecollective_worker.contracts.errors import RoleUnavailable
from kubecollective_worker.contracts.protocol import (
    DESIRED_PATH,
    HEALTH_PATH,
    REPORT_PATH,
    REPORT_WAIT_SECONDS,
    Desired,
)
from kubecollective_worker.contracts.websocket import RESET_PATH, STACKS_PATH
from kubecollective_worker.coordinator import (
    call_routes,
    package_routes,
    prompts,
    training_routes,
    tunnel_routes,
)
from kubecollective_worker.coordinator.coordinator import Coordinator
from kubecollective_worker.coordinator.role_runner import RoleRunner
from kubecollective_worker.coordinator.run_routes import DetachedRuns
from kubecollective_worker.host.critical_task import critical_task
from kubecollective_worker.sequencing.multi_role import MultiRoleCalls

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def application(coordinator: Coordinator, token: str) -> web.Application:
    expected = f"Bearer {token}".encode()

    @web.middleware
    async def authenticate(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path == HEALTH_PATH:
            return web.Response(text="ok")
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(given, expected):
            return _error(401, "this needs the group's token")
        try:
            return await handler(request)
        except RoleUnavailable as error:
            return _error(409, str(error))

    async def put_desired(request: web.Request) -> web.Response:
        try:
            desired = Desired.from_json(await request.json())
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            return _error(400, f"this is no desired state: {error!r}")
        if desired.instance != coordinator.report.instance:
            return _error(409, "this was meant for an earlier coordinator")
        coordinator.configure(desired)
        return web.json_response(dataclasses.asdict(coordinator.report))

    async def get_report(request: web.Request) -> web.Response:
        after = request.query.get("after", "")
        serial = int(after) if after.isdecimal() else -1
        report = await coordinator.next_report(serial, REPORT_WAIT_SECONDS)
        return web.json_response(dataclasses.asdict(report))

    def chosen(request: web.Request) -> list[RoleRunner]:
        name = request.query.get("role")
        return [coordinator.role(name)] if name else list(coordinator.roles.values())

    async def reset(request: web.Request) -> web.Response:
        roles = chosen(request)
        if not roles:
            raise RoleUnavailable("the group has not started yet")
        for role in roles:
            role.reset()
        return web.json_response({"epoch": max([(await role.ready()).number for role in roles])})

    async def stacks(request: web.Request) -> web.Response:
        found: list[dict[str, Any]] = []
        for role in chosen(request):
            if epoch := role.epoch:
                for rank in await epoch.stacks():
                    pod = epoch.member_of(rank.rank)[0].name
                    found.append(
                        {"role": role.name, "rank": rank.rank, "pod": pod, "stack": rank.stack}
                    )
        return web.json_response({"stacks": found})

    async def get_prompts(request: web.Request) -> web.Response:
        found = [{"role": role, "rank": rank} for role, rank in prompts.waiting(chosen(request))]
        return web.json_response({"prompts": found})

    app = web.Application(middlewares=[authenticate], client_max_size=8 << 20)
    app.add_routes(
        [
            web.put(DESIRED_PATH, put_desired),
            web.get(REPORT_PATH, get_report),
            web.post(RESET_PATH, reset),
            web.get(STACKS_PATH, stacks),
            web.get(PROMPTS_PATH, get_prompts),
        ]
    )
    package_routes.add_routes(app, coordinator.packages)
    training_routes.add_routes(app, coordinator, chosen)
    last_tunnel = tunnel_routes.add_routes(app, coordinator)
    runs = DetachedRuns(app, coordinator)
    last_call = call_routes.add_routes(
        app, coordinator.callable_role, MultiRoleCalls(coordinator), RoleRunner.calls_ended, runs
    )

    async def watch_for_idleness(_: web.Application) -> AsyncIterator[None]:
        task = critical_task(coordinator.stop_when_idle(lambda: max(last_call(), last_tunnel())))
        yield
        task.cancel()

    app.cleanup_ctx.append(watch_for_idleness)
    return app


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": message}, status=status)
