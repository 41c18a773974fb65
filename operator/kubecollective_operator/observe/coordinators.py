"""The operator's lines to the coordinators.

Each line holds one request open, which the coordinator answers when its report changes. So news
arrives at once, and a settled group costs almost nothing. TCP keep-alive finds a dead node. A
coordinator runs beside its users' code, so its report is untrusted input, and no reconcile ever
waits for one.
"""

from __future__ import annotations

import asyncio
import dataclasses
import re
import socket
import time
from collections.abc import Callable
from typing import Any

import aiohttp
from pydantic import TypeAdapter

from kubecollective_operator.controller.election import NotLeader
from kubecollective_operator.controller.rate_limiter import RateLimiter
from kubecollective_operator.controller.workqueue import Key
from kubecollective_operator.model.observation import Contact
from kubecollective_worker.contracts.protocol import (
    DESIRED_PATH,
    REPORT_PATH,
    REPORT_WAIT_SECONDS,
    Desired,
    Report,
)

MAX_REPORT_BYTES = 512 << 10
_CONNECT_SECONDS = 3
_ANSWER_SECONDS = 10
_LATEST_TIME = 2.0**33
_KEEP_ALIVE = {"TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 4}
_ERRORS = (aiohttp.ClientError, OSError, asyncio.TimeoutError, ValueError)
_report = TypeAdapter(Report)


def parse_report(data: bytes) -> Report:
    """Raise `ValueError` for anything that could not be stored in a status."""
    report = _report.validate_json(data)
    numbers: list[float] = [report.serial, report.epoch, report.charged]
    numbers += [link.epoch for link in report.links]
    for role in report.roles:
        numbers.append(role.epoch)
        if found := role.verification:
            numbers += [found.first_collective_seconds, found.latency_seconds]
            numbers.append(found.bus_bandwidth // 2**30)
    words = [report.instance]
    if failure := report.last_failure:
        numbers += [failure.time, failure.rank or 0, failure.exit_code or 0]
        words.append(failure.reason)
    if not all(0 <= number < _LATEST_TIME for number in numbers):
        raise ValueError("its report has a number that is out of range")
    if not all(re.fullmatch(r"[A-Za-z0-9]{1,64}", word) for word in words):
        raise ValueError("its report has a malformed name")
    return report


@dataclasses.dataclass
class _Line:
    address: str
    token: str
    contact: Contact = dataclasses.field(default_factory=Contact)
    pace: RateLimiter = dataclasses.field(
        default_factory=lambda: RateLimiter(burst=30, per_second=2)
    )
    listening: asyncio.Task[None] | None = None
    #: The latest instruction, until it has been sent.
    unsent: Desired | None = None
    sending: asyncio.Task[None] | None = None


class Coordinators:
    def __init__(self, changed: Callable[[Key], None], fence: Callable[[], None]) -> None:
        self._changed, self._fence = changed, fence
        self._lines: dict[Key, _Line] = {}
        connector = aiohttp.TCPConnector(limit=0, socket_factory=_kept_alive)
        self._session = aiohttp.ClientSession(connector=connector, auto_decompress=False)

    async def close(self) -> None:
        for key in list(self._lines):
            self.hang_up(key)
        await self._session.close()

    def contact(self, key: Key, address: str, token: str) -> Contact:
        """The latest from this coordinator. The first call opens the line."""
        line = self._lines.get(key)
        if line is None or (line.address, line.token) != (address, token):
            self.hang_up(key)
            line = self._lines[key] = _Line(address, token)
            line.listening = asyncio.create_task(self._listen(key, line))
        return line.contact

    def hang_up(self, key: Key) -> None:
        if line := self._lines.pop(key, None):
            for task in filter(None, (line.listening, line.sending)):
                task.cancel()

    def instruct(self, key: Key, desired: Desired) -> None:
        """Send it after any that is on its way. The answer, or the lack of one, comes as news."""
        line = self._lines[key]
        line.unsent = desired
        if line.sending is None or line.sending.done():
            line.sending = asyncio.create_task(self._send(key, line))

    async def _send(self, key: Key, line: _Line) -> None:
        while desired := line.unsent:
            try:
                self._fence()
                body = dataclasses.asdict(desired)
                report = await self._ask(line, "PUT", DESIRED_PATH, _ANSWER_SECONDS, json=body)
            except NotLeader:
                return
            except _ERRORS as error:
                self._failed(key, line, error)
                self._listen_anew(key, line)
            else:
                self._heard(key, line, report)
            if line.unsent == desired:
                line.unsent = None

    def _listen_anew(self, key: Key, line: _Line) -> None:
        if line.listening:
            line.listening.cancel()
        line.listening = asyncio.create_task(self._listen(key, line, pause=1.0))

    async def _listen(self, key: Key, line: _Line, pause: float = 0.0) -> None:
        after = -1
        while self._lines.get(key) is line:
            await asyncio.sleep(pause)
            seconds = _ANSWER_SECONDS + (REPORT_WAIT_SECONDS if after >= 0 else 0)
            try:
                report = await self._ask(line, "GET", REPORT_PATH, seconds, params={"after": after})
            except _ERRORS as error:
                if after < 0:  # One broken request is no news. The next one tells.
                    self._failed(key, line, error)
                    pause = min(5.0, 0.1 + (time.time() - line.contact.since) / 20)
                after = -1
            else:
                self._heard(key, line, report)
                after, pause = report.serial, max(0.02, line.pace.delay())

    def _heard(self, key: Key, line: _Line, report: Report) -> None:
        known = line.contact.report
        if not known or known.instance != report.instance or known.serial < report.serial:
            line.contact = Contact(report)
            self._changed(key)

    def _failed(self, key: Key, line: _Line, error: Exception) -> None:
        if not line.contact.error:
            words = str(error).splitlines()[0][:200] if str(error) else "it timed out"
            line.contact = Contact(error=words, since=time.time())
            self._changed(key)

    async def _ask(
        self, line: _Line, method: str, path: str, seconds: float, **more: Any
    ) -> Report:
        async with self._session.request(
            method,
            f"http://{line.address}{path}",
            headers={"Authorization": f"Bearer {line.token}"},
            timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=_CONNECT_SECONDS),
            allow_redirects=False,
            **more,
        ) as response:
            if response.status != 200:
                raise ValueError(f"it answered with HTTP {response.status}")
            data = bytearray()
            async for chunk in response.content.iter_any():
                data += chunk
                if len(data) > MAX_REPORT_BYTES:
                    raise ValueError(f"its report is larger than {MAX_REPORT_BYTES} bytes")
            return parse_report(bytes(data))


def _kept_alive(address: aiohttp.AddrInfoType) -> socket.socket:
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection
