"""The routes that join a client to a service in a rank's pod. See `contracts.tunnels`."""

from __future__ import annotations

import asyncio
import secrets
import socket
from collections.abc import Callable

from aiohttp import web

from kubecollective_worker.contracts import tunnels
from kubecollective_worker.contracts.errors import RoleUnavailable
from kubecollective_worker.contracts.ranks import name_ranks
from kubecollective_worker.coordinator.actor_runtime import ActorCallError
from kubecollective_worker.coordinator.coordinator import Coordinator
from kubecollective_worker.coordinator.epoch import Epoch
from kubecollective_worker.coordinator.tunnel_copy import TunnelCopy

_SWITCHING = f"HTTP/1.1 101 Switching Protocols\r\n{tunnels.UPGRADE_HEADERS}\r\n".encode()


def add_routes(app: web.Application, coordinator: Coordinator) -> Callable[[], float]:
    """Add the routes, and return a function that tells when a tunnel was last open."""
    #: By ticket, the pod's connection once it has come.
    expected: dict[str, socket.socket | None] = {}
    copies: set[TunnelCopy] = set()
    last_open = 0.0

    async def call_pod(epoch: Epoch, rank: int, ticket: str) -> None:
        pod, container = epoch.member_of(rank)
        role = next(r for r in coordinator.report.roles if r.name == epoch.role.name)
        call = container.agent.open_tunnel(ticket, epoch.rank_infos[rank], role.master_address)
        try:
            await asyncio.wait_for(call, tunnels.OPEN_SECONDS)
        except ActorCallError as error:
            trouble = f"has failed: {error.cause}"
        except asyncio.TimeoutError:
            trouble = "does not answer"
        else:
            return
        why = f"pod {pod.name} of rank {rank} {trouble}"
        # A role that has finished replaces nothing, so waiting would not help.
        raise RoleUnavailable(why) if coordinator.role(role.name).finished else _not_yet(why)

    async def from_client(request: web.Request) -> web.Response:
        nonlocal last_open
        last_open = asyncio.get_running_loop().time()
        epoch = _latest_epoch(coordinator, request)
        rank, ranks = request.query.get("rank", ""), range(len(epoch.rank_infos))
        if not (rank.isdecimal() and int(rank) in ranks):
            raise RoleUnavailable(
                f"role {epoch.role.name} has no rank {rank}, only {name_ranks(ranks)}"
            )
        expected[ticket := secrets.token_hex(16)] = None
        try:
            await call_pod(epoch, int(rank), ticket)
            pod = expected[ticket]
            assert pod
            copies.add(TunnelCopy(_take_over(request), pod))
            expected[ticket] = None
        finally:
            if unused := expected.pop(ticket):
                unused.close()
        return web.Response()

    async def from_pod(request: web.Request) -> web.Response:
        ticket = request.query.get("ticket", "")
        if ticket not in expected or expected[ticket]:
            raise RoleUnavailable("no client waits for this tunnel")
        expected[ticket] = _take_over(request)
        return web.Response()

    def last_use() -> float:
        nonlocal last_open
        if copies:
            last_open = asyncio.get_running_loop().time()
        copies.difference_update([copy for copy in copies if copy.ended])
        return last_open

    app.add_routes([web.get(tunnels.TUNNEL_PATH, from_client), web.get(tunnels.POD_PATH, from_pod)])
    return last_use


def _latest_epoch(coordinator: Coordinator, request: web.Request) -> Epoch:
    """The role's latest epoch, even if it is over: its pods may still be there."""
    if not coordinator.roles:
        raise _not_yet("the group has not started yet")
    role = coordinator.role(request.query.get("role", ""))
    if not role.epoch and role.finished:
        raise RoleUnavailable(f"role {role.name} has ended before it had pods")
    if not role.epoch:
        raise _not_yet(f"role {role.name} has no pods yet")
    return role.epoch


def _not_yet(why: str) -> web.HTTPException:
    """An answer after which the client tries again."""
    return web.HTTPServiceUnavailable(text=why)


def _take_over(request: web.Request) -> socket.socket:
    """Take the connection away from aiohttp, whose response then goes nowhere.

    The other end sends nothing more until it has the 101, so aiohttp holds none of its bytes.
    """
    if not request.transport:
        raise ConnectionResetError
    connection: socket.socket = request.transport.get_extra_info("socket").dup()
    request.transport.abort()
    try:
        tunnels.tune(connection)
        connection.setblocking(True)
        connection.sendall(_SWITCHING)
    except OSError:
        connection.close()
        raise
    return connection
