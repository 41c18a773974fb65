"""Holds each role's latest detached run, and serves it. `contracts.runs` has the protocol."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Mapping

from aiohttp import web

from kubecollective_worker.contracts import runs, websocket
from kubecollective_worker.contracts.builtin_calls import BuiltinCall
from kubecollective_worker.contracts.calls import Call, CallResult, ResultKind
from kubecollective_worker.contracts.runs import RunReport, RunState
from kubecollective_worker.coordinator.coordinator import Coordinator
from kubecollective_worker.coordinator.detached_run import DetachedRun
from kubecollective_worker.sequencing.sequencer import Sequencer


class DetachedRuns:
    """`call_routes` serves `runs.START_PATH`, because it holds the roles' queues."""

    def __init__(self, app: web.Application, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._latest: dict[str, DetachedRun] = {}
        app.add_routes(
            [web.get(runs.OUTPUT_PATH, self._show), web.post(runs.STOP_PATH, self._stop)]
        )

    def unfinished(self, role: str) -> RunReport | None:
        run = self._of(role)
        return run.report if run and not run.report.ended else None

    def start(self, query: Mapping[str, str], call: Call, sequencer: Sequencer) -> CallResult:
        """Queue a run. The result says only whether it was accepted."""
        role = self._coordinator.role(query.get("role", "")).name
        if call.builtin != BuiltinCall.RUN_COMMAND:
            return CallResult(ResultKind.REFUSED, "only a command can be detached")
        if other := self.unfinished(role):
            return CallResult(
                ResultKind.REFUSED,
                f"role {role} has a detached run already, of `{other.command}`. Wait for it with "
                "`kubectl collective logs -f`, or end it with `kubectl collective stop`",
            )
        command = query["command"][: runs.MAX_COMMAND]
        report = RunReport(role, query["id"][:64], command, RunState.QUEUED.value, time.time())
        self._latest[role] = DetachedRun(report, call, sequencer, self._coordinator.report_run)
        return CallResult(ResultKind.DONE)

    def _of(self, role: str) -> DetachedRun | None:
        return self._latest.get(self._coordinator.role(role).name)

    async def _stop(self, request: web.Request) -> web.Response:
        if run := self._of(request.query.get("role", "")):
            await run.stop()
        return web.json_response({"run": run and dataclasses.asdict(run.report)})

    async def _show(self, request: web.Request) -> web.WebSocketResponse:
        run = self._of(request.query.get("role", ""))
        socket = web.WebSocketResponse(compress=False, timeout=1)
        await socket.prepare(request)
        with contextlib.suppress(ConnectionError):
            if run:
                await _send_output(socket, run, follow="follow" in request.query)
            else:
                await socket.send_bytes(websocket.encode(runs.RUN, run=None))
        return socket


async def _send_output(socket: web.WebSocketResponse, run: DetachedRun, follow: bool) -> None:
    """Each client reads at its own pace. `gap` tells it that output before a batch is gone."""
    position, output = 0, run.output
    while True:
        report, end = run.report, output.end
        while position < end:
            gap, position = position < output.start, max(position, output.start)
            ranks, pieces = zip(*output.batch(position), strict=True)
            position += len(pieces)
            await socket.send_bytes(
                websocket.encode(websocket.OUTPUTS, pieces, ranks=ranks, gap=gap)
            )
        await socket.send_bytes(websocket.encode(runs.RUN, run=dataclasses.asdict(report)))
        if report.ended or not follow:
            return
        if (report, position) == (run.report, output.end):
            await run.changed(websocket.PING_SECONDS)
