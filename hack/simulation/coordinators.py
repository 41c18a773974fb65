"""Fake coordinators: one server that speaks their protocol at every head's address."""

import asyncio
import contextlib
import secrets
import time
from collections import defaultdict
from dataclasses import asdict, replace
from typing import Any, Literal

from aiohttp import web

from kubecollective_worker.contracts import protocol
from kubecollective_worker.contracts.protocol import (
    Desired,
    FailureReport,
    RecoveryReport,
    Report,
    RoleReport,
    Step,
    VerificationReport,
)

_FORMATION = (Step.PREPARING, Step.RENDEZVOUS, Step.VERIFYING, Step.LAUNCHING, Step.READY)
#: Long enough for the operator to see each step, as it does from a real coordinator.
_STEP_SECONDS = 0.1

Behavior = Literal["normal", "unresponsive", "garbled", "chatty"]


class FakeCoordinator:
    def __init__(self, behavior: Behavior) -> None:
        self.behavior = behavior
        self.report = Report(secrets.token_hex(8))
        self.configure_requests = 0
        self._desired: Desired | None = None
        self._changed = asyncio.Event()
        self._forming: asyncio.Task[None] | None = None

    def configure(self, desired: Desired) -> None:
        before, self._desired = self._desired, desired
        self._publish(applied=desired.digest)
        if desired.stop:
            self.enter(Step.STOPPED)
        elif any(len(role.pods) < role.replicas for role in desired.roles):
            self.enter(Step.WAITING)
        elif before is None or before.roles != desired.roles:
            self.form()

    def enter(self, step: Step, **changes: Any) -> None:
        """Put every role at that step, and leave it there."""
        if self._forming:
            self._forming.cancel()
        self._describe(step, **changes)

    def fail(self, reason: str, fatal: bool = False) -> None:
        failure = FailureReport(reason, "Rank 0 ended", role="worker", rank=0, time=time.time())
        step = Step.FAILED if fatal else Step.DIAGNOSING
        self.enter(step, last_failure=failure, charged=self.report.charged + 1)

    def recover(self, reason: str, message: str) -> None:
        """Report a recovery that followed no failure."""
        earlier = self.report.recoveries
        new = RecoveryReport(len(earlier) + 1, "worker", reason, message, time.time())
        self._publish(recoveries=(*earlier, new))

    def become_idle(self) -> None:
        self.enter(Step.STOPPED, idle=True)

    def form(self) -> None:
        async def walk() -> None:
            for step in _FORMATION[1:]:
                await asyncio.sleep(_STEP_SECONDS)
                self._describe(step)

        assert self._desired
        self.enter(_FORMATION[0], epoch=max(self.report.epoch + 1, self._desired.first_epoch))
        self._forming = asyncio.create_task(walk())

    async def next_report(self, after: int) -> Report:
        if self.behavior == "chatty":
            self._publish()
        if after == self.report.serial:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), protocol.REPORT_WAIT_SECONDS)
        return self.report

    def _describe(self, step: Step, **changes: Any) -> None:
        assert self._desired
        rendezvous_done = step not in (Step.WAITING, Step.PREPARING, Step.RENDEZVOUS)
        verified = rendezvous_done and step is not Step.VERIFYING
        roles = tuple(
            RoleReport(
                role.name,
                step,
                changes.get("epoch", self.report.epoch),
                joined=len(role.pods) == role.replicas,
                placement=protocol.placement_digest(role.pods),
                master_address="127.0.0.1:29500" if rendezvous_done else "",
                verification=VerificationReport(0.01, 0.001, 10**9) if verified else None,
                trouble=changes.get("last_failure"),
            )
            for role in self._desired.roles
        )
        stopped = tuple(replace(role, step=step) for role in self.report.roles)
        self._publish(roles=roles or stopped, **changes)

    def _publish(self, **changes: Any) -> None:
        self.report = replace(self.report, serial=self.report.serial + 1, **changes)
        self._changed.set()
        self._changed = asyncio.Event()


class Coordinators:
    def __init__(self) -> None:
        #: How the coordinators of the groups with these names behave once they are configured.
        self.behaviors: dict[str, Behavior] = {}
        self.at: defaultdict[str, FakeCoordinator] = defaultdict(lambda: FakeCoordinator("normal"))

    async def serve(self) -> web.AppRunner:
        app = web.Application(client_max_size=8 << 20)
        app.add_routes(
            [web.put(protocol.DESIRED_PATH, self._put), web.get(protocol.REPORT_PATH, self._get)]
        )
        runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1
        )
        await runner.setup()
        await web.TCPSite(runner, "0.0.0.0", protocol.PORT, backlog=4096).start()
        return runner

    def _addressed(self, request: web.Request) -> FakeCoordinator:
        return self.at[request.url.host or ""]

    async def _put(self, request: web.Request) -> web.Response:
        coordinator, desired = self._addressed(request), Desired.from_json(await request.json())
        coordinator.configure_requests += 1
        coordinator.behavior = self.behaviors.get(desired.group, "normal")
        if coordinator.behavior == "unresponsive":
            await asyncio.Event().wait()
        coordinator.configure(desired)
        return _answer(coordinator, coordinator.report)

    async def _get(self, request: web.Request) -> web.Response:
        coordinator = self._addressed(request)
        return _answer(coordinator, await coordinator.next_report(int(request.query["after"])))


def _answer(coordinator: FakeCoordinator, report: Report) -> web.Response:
    if coordinator.behavior == "garbled":
        return web.Response(body=b"[" * 2**20)
    return web.json_response(asdict(report))
