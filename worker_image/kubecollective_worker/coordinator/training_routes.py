"""The routes that show a group's training: its progress, a profile, and an attempt's log."""

from __future__ import annotations

import asyncio
import base64
from collections.abc import Callable, Sequence

from aiohttp import web

from kubecollective_worker.contracts.errors import RoleUnavailable
from kubecollective_worker.contracts.progress import (
    MAX_PROFILE_BYTES,
    profile_patience,
    profile_refusal,
)
from kubecollective_worker.contracts.protocol import LOG_PATH
from kubecollective_worker.contracts.websocket import PROFILE_PATH, PROGRESS_PATH
from kubecollective_worker.coordinator import diagnosis
from kubecollective_worker.coordinator.actor_runtime import ActorCallError
from kubecollective_worker.coordinator.coordinator import Coordinator
from kubecollective_worker.coordinator.epoch import Epoch
from kubecollective_worker.coordinator.role_runner import RoleRunner
from kubecollective_worker.coordinator.training import summarize

Chosen = Callable[[web.Request], Sequence[RoleRunner]]


def add_routes(app: web.Application, coordinator: Coordinator, chosen: Chosen) -> None:
    profiling = asyncio.Lock()

    async def progress(request: web.Request) -> web.Response:
        roles = [
            {"role": role.name, "ranks": role.training.live(role.epoch) if role.epoch else []}
            for role in chosen(request)
        ]
        return web.json_response({"roles": roles})

    async def profile(request: web.Request) -> web.Response:
        role = coordinator.role(request.query.get("role", ""))
        try:
            seconds = float(request.query["seconds"])
            ranks = sorted({int(rank) for rank in request.query["ranks"].split(",")})
        except (KeyError, ValueError):
            raise RoleUnavailable("a profile needs its seconds and its ranks") from None
        if not (role.is_ready and role.epoch):
            raise RoleUnavailable(f"role {role.name} is not running")
        if refusal := profile_refusal(seconds, ranks, len(role.epoch.rank_infos)):
            raise RoleUnavailable(refusal)
        if profiling.locked():
            raise RoleUnavailable("another profile of this group is being recorded")
        async with profiling:
            with role.training.profiling():
                traces = await _record(role.epoch, ranks, seconds)
        packed = {rank: base64.b64encode(trace).decode() for rank, trace in traces.items()}
        return web.json_response({"role": role.name, "traces": packed})

    async def log(request: web.Request) -> web.Response:
        for role in coordinator.roles.values():
            for epoch, packed in role.training.attempts.logs.items():
                if str(epoch) == request.query.get("epoch"):
                    return web.Response(body=packed)
        raise RoleUnavailable("that attempt has no log")

    app.add_routes(
        [web.get(PROGRESS_PATH, progress), web.post(PROFILE_PATH, profile), web.get(LOG_PATH, log)]
    )


async def _record(epoch: Epoch, ranks: Sequence[int], seconds: float) -> dict[int, bytes]:
    patience = profile_patience(summarize(epoch.progress()).step_seconds)

    async def record(rank: int) -> bytes:
        agent = epoch.member_of(rank)[1].agent
        try:
            return await agent.profile(rank, seconds, patience, MAX_PROFILE_BYTES // len(ranks))
        except ActorCallError as error:
            why = diagnosis.agent_error(rank, error.cause, "").message
            raise RoleUnavailable(f"rank {rank} has no profile: {why}") from None

    # All are awaited, so that the next profile finds no rank still recording.
    results = await asyncio.gather(*map(record, ranks), return_exceptions=True)
    traces = {}
    for rank, result in zip(ranks, results, strict=True):
        if isinstance(result, BaseException):
            raise result
        traces[rank] = result
    return traces
