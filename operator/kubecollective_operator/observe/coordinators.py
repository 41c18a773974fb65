"""The operator's connections to the coordinators: reads their reports, sends the desired state.

Each connection long-polls for a report, which the coordinator sends when it changes. So a change
arrives at once, and a stable group costs almost nothing. TCP keep-alive detects a dead node. A
coordinator runs beside its users' code, so its report is untrusted input, and no reconcile ever
waits for one.
"""

from __future__ import annotations

import asyncio
import dataclasses
import re
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
from pydantic import TypeAdapter

from kubecollective.api import MAX_RANKS
from kubecollective_operator.controller.election import NotLeader
from kubecollective_operator.controller.rate_limiter import RateLimiter
from kubecollective_operator.controller.workqueue import GroupKey
from kubecollective_operator.kube.api_server import ApiUnavailable
from kubecollective_operator.model.observation import ConnectionState
from kubecollective_worker.contracts.protocol import (
    DESIRED_PATH,
    LOG_PATH,
    MAX_ATTEMPTS,
    REPORT_PATH,
    REPORT_WAIT_SECONDS,
    Desired,
    Report,
    RoleReport,
)
from kubecollective_worker.contracts.saved_logs import MAX_PACKED_BYTES
from kubecollective_worker.contracts.text import plain

MAX_REPORT_BYTES = 512 << 10
_CONNECT_SECONDS = 3
_RESPONSE_SECONDS = 10
_RETRY_SECONDS = 2
#: The limit on a report's numbers. It is large enough for a Unix time.
_MAX_NUMBER = 2.0**33
_KEEP_ALIVE = {"TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 4}
_ERRORS = (aiohttp.ClientError, OSError, asyncio.TimeoutError, ValueError)
_report_adapter = TypeAdapter(Report)

#: Stores a packed log, and returns whether it was accepted.
StoreLog = Callable[[bytes], Awaitable[bool]]


def parse_report(data: bytes) -> Report:
    """Parse a report. Raises `ValueError` for anything that could not be stored in a status."""
    report = _report_adapter.validate_json(data)
    numbers: list[float] = [report.serial, report.epoch, report.charged]
    numbers += [link.epoch for link in report.links]
    identifiers = [report.instance]
    for role in report.roles:
        numbers.append(role.epoch)
        if found := role.verification:
            numbers += [found.first_collective_seconds, found.latency_seconds]
            numbers.append(found.bus_bandwidth // 2**30)
        numbers += _training_numbers(role)
        identifiers += filter(None, (attempt.outcome for attempt in role.attempts))
    if any(len(role.attempts) > MAX_ATTEMPTS for role in report.roles):
        raise ValueError("its report has too many attempts")
    if any(len(role.members) > MAX_RANKS for role in report.roles):
        raise ValueError("its report has too many members")
    troubles = (role.trouble for role in report.roles)
    for failure in filter(None, [report.last_failure, *report.failures, *troubles]):
        numbers += [failure.time, failure.rank or 0, failure.exit_code or 0]
        identifiers.append(failure.reason)
    for run in report.runs:
        numbers += [run.began, run.ended, run.rank or 0, run.exit_code or 0]
    for recovery in report.recoveries:
        numbers += [recovery.number, recovery.time]
        identifiers.append(recovery.reason)
    if not all(0 <= number < _MAX_NUMBER for number in numbers):
        raise ValueError("its report has a number that is out of range")
    if not all(re.fullmatch(r"[A-Za-z0-9]{1,64}", name) for name in identifiers):
        raise ValueError("its report has a malformed name")
    return report


def _training_numbers(role: RoleReport) -> list[float]:
    numbers: list[float] = []
    large: list[float] = []
    for each in role.attempts:
        numbers += [each.epoch, each.began, each.ready, each.ended, each.training_seconds]
        numbers += [each.first_step_began, each.last_step_ended, each.saved_step_ended]
        large += [each.from_step, each.to_step, each.saved_step]
    if progress := role.progress:
        numbers += [progress.time, progress.step_seconds, progress.waiting or 0]
        large += [progress.step or 0, progress.memory, progress.gpu_memory]
        if straggler := progress.straggler:
            numbers += [straggler.rank, straggler.slowdown, straggler.since]
        numbers.append(progress.stall.since if progress.stall else 0)
    return numbers + [number // 2**29 for number in large]


@dataclasses.dataclass
class _Connection:
    address: str
    token: str
    state: ConnectionState = dataclasses.field(default_factory=ConnectionState)
    rate_limiter: RateLimiter = dataclasses.field(
        default_factory=lambda: RateLimiter(burst=30, per_second=2)
    )
    polling: asyncio.Task[None] | None = None
    #: The latest desired state, until it has been sent.
    unsent: Desired | None = None
    sending: asyncio.Task[None] | None = None
    #: By epoch, each log that is being saved, and whether those that are done were accepted.
    saving: dict[int, asyncio.Task[None]] = dataclasses.field(default_factory=dict)
    logs: dict[int, bool] = dataclasses.field(default_factory=dict)


class CoordinatorConnections:
    """One connection for each group. `on_change` is called when a connection's state changes."""

    def __init__(
        self, on_change: Callable[[GroupKey], None], check_leader: Callable[[], None]
    ) -> None:
        self._on_change, self._check_leader = on_change, check_leader
        self._connections: dict[GroupKey, _Connection] = {}
        connector = aiohttp.TCPConnector(limit=0, socket_factory=_keep_alive_socket)
        self._session = aiohttp.ClientSession(connector=connector, auto_decompress=False)

    async def close(self) -> None:
        for key in list(self._connections):
            self.disconnect(key)
        await self._session.close()

    def state(self, key: GroupKey, address: str, token: str) -> ConnectionState:
        """Return the latest report or error, without waiting. The first call starts polling."""
        connection = self._connections.get(key)
        if connection is None or (connection.address, connection.token) != (address, token):
            self.disconnect(key)
            connection = self._connections[key] = _Connection(address, token)
            connection.polling = asyncio.create_task(self._poll(key, connection))
        return dataclasses.replace(connection.state, logs=dict(connection.logs))

    def disconnect(self, key: GroupKey) -> None:
        if connection := self._connections.pop(key, None):
            for task in filter(
                None, (connection.polling, connection.sending, *connection.saving.values())
            ):
                task.cancel()

    def send_desired_state(self, key: GroupKey, desired: Desired) -> None:
        """Send this in the background, after any send in progress.

        The response, or the error, updates the connection's state.
        """
        connection = self._connections[key]
        connection.unsent = desired
        if connection.sending is None or connection.sending.done():
            connection.sending = asyncio.create_task(self._send(key, connection))

    def save_log(self, key: GroupKey, epoch: int, store: StoreLog) -> None:
        """Fetch an attempt's log in the background, and pass it to `store`."""
        connection = self._connections[key]
        if epoch not in connection.saving:
            connection.saving[epoch] = asyncio.create_task(
                self._save(key, connection, epoch, store)
            )

    async def _save(
        self, key: GroupKey, connection: _Connection, epoch: int, store: StoreLog
    ) -> None:
        try:
            packed = await self._fetch(
                connection,
                "GET",
                LOG_PATH,
                _RESPONSE_SECONDS,
                MAX_PACKED_BYTES,
                params={"epoch": epoch},
            )
            connection.logs[epoch] = await store(packed)
        except ValueError:
            connection.logs[epoch] = False
        except (*_ERRORS, ApiUnavailable, NotLeader):
            await asyncio.sleep(_RETRY_SECONDS)  # The next plan asks again.
        finally:
            del connection.saving[epoch]
        self._on_change(key)

    async def _send(self, key: GroupKey, connection: _Connection) -> None:
        while desired := connection.unsent:
            try:
                self._check_leader()
                body = dataclasses.asdict(desired)
                report = await self._request(
                    connection, "PUT", DESIRED_PATH, _RESPONSE_SECONDS, json=body
                )
            except NotLeader:
                return
            except _ERRORS as error:
                self._on_error(key, connection, error)
                self._restart_polling(key, connection)
            else:
                self._on_report(key, connection, report)
            if connection.unsent == desired:
                connection.unsent = None

    def _restart_polling(self, key: GroupKey, connection: _Connection) -> None:
        if connection.polling:
            connection.polling.cancel()
        connection.polling = asyncio.create_task(self._poll(key, connection, pause=1.0))

    async def _poll(self, key: GroupKey, connection: _Connection, pause: float = 0.0) -> None:
        after = -1
        while self._connections.get(key) is connection:
            await asyncio.sleep(pause)
            timeout = _RESPONSE_SECONDS + (REPORT_WAIT_SECONDS if after >= 0 else 0)
            try:
                report = await self._request(
                    connection, "GET", REPORT_PATH, timeout, params={"after": after}
                )
            except _ERRORS as error:
                if after < 0:  # A long poll may just break. Only a failed retry is an error.
                    self._on_error(key, connection, error)
                    pause = min(5.0, 0.1 + (time.time() - connection.state.error_since) / 20)
                after = -1
            else:
                self._on_report(key, connection, report)
                after, pause = report.serial, max(0.02, connection.rate_limiter.delay())

    def _on_report(self, key: GroupKey, connection: _Connection, report: Report) -> None:
        previous = connection.state.report
        if not previous or previous.instance != report.instance or previous.serial < report.serial:
            connection.state = ConnectionState(report)
            self._on_change(key)

    def _on_error(self, key: GroupKey, connection: _Connection, error: Exception) -> None:
        if not connection.state.error:
            message = plain(str(error).splitlines()[0][:200]) if str(error) else "it timed out"
            connection.state = ConnectionState(error=message, error_since=time.time())
            self._on_change(key)

    async def _request(
        self, connection: _Connection, method: str, path: str, timeout: float, **options: Any
    ) -> Report:
        data = await self._fetch(connection, method, path, timeout, MAX_REPORT_BYTES, **options)
        return parse_report(data)

    async def _fetch(
        self,
        connection: _Connection,
        method: str,
        path: str,
        timeout: float,
        most: int,
        **options: Any,
    ) -> bytes:
        async with self._session.request(
            method,
            f"http://{connection.address}{path}",
            headers={"Authorization": f"Bearer {connection.token}"},
            timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=_CONNECT_SECONDS),
            allow_redirects=False,
            **options,
        ) as response:
            if response.status != 200:
                raise ValueError(f"it answered with HTTP {response.status}")
            data = bytearray()
            async for chunk in response.content.iter_any():
                data += chunk
                if len(data) > most:
                    raise ValueError(f"its report is larger than {most} bytes")
            return bytes(data)


def _keep_alive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    sock = socket.socket(*address[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return sock
