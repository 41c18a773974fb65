"""The WebSocket route on which clients make calls. `contracts.websocket` has the messages."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from functools import partial

from aiohttp import WSCloseCode, WSMsgType, web

from kubecollective_worker.contracts import websocket
from kubecollective_worker.contracts.calls import Call, CallResult, ResultKind
from kubecollective_worker.contracts.errors import RoleUnavailable
from kubecollective_worker.contracts.limits import MAX_UNSENT_OUTPUT_BYTES
from kubecollective_worker.sequencing.interface import Ranks
from kubecollective_worker.sequencing.multi_role import MultiRoleCalls
from kubecollective_worker.sequencing.output import OMISSION
from kubecollective_worker.sequencing.sequencer import Listener, Sequencer

#: A client that answers no ping for this long is gone, though its connection never closed.
CLIENT_TIMEOUT_SECONDS = 60.0


def add_routes(
    app: web.Application, lookup: Callable[[str], Ranks], multi_role: MultiRoleCalls | None = None
) -> Callable[[], float]:
    """Add the route, and return a function that tells when any role last had a call.

    `lookup` must always give the same object for a role, also when an empty name selects it.
    """
    sequencers: dict[int, Sequencer] = {}
    sockets: set[web.WebSocketResponse] = set()

    def sequencer_for(role: str) -> Sequencer:
        ranks = lookup(role)
        if id(ranks) not in sequencers:
            sequencers[id(ranks)] = Sequencer(ranks)
        return sequencers[id(ranks)]

    def submit(role: str, call: Call, listener: Listener) -> asyncio.Future[CallResult]:
        if call.multi_role_id and multi_role:
            return multi_role.submit(call, sequencer_for(role), listener)
        return sequencer_for(role).submit(call, listener)

    async def serve(request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(
            compress=False, max_msg_size=websocket.MAX_CALL_BYTES, timeout=1
        )
        await socket.prepare(request)
        sockets.add(socket)
        try:
            await _ClientConnection(socket, partial(submit, request.query.get("role", ""))).serve()
        finally:
            sockets.discard(socket)
        return socket

    async def close_sockets(_: web.Application) -> None:
        await asyncio.gather(*(socket.close(code=WSCloseCode.GOING_AWAY) for socket in sockets))

    app.router.add_get(websocket.CALLS_PATH, serve)
    app.on_shutdown.append(close_sockets)
    return lambda: max((each.last_call() for each in sequencers.values()), default=0.0)


class _ClientConnection:
    """One connection. Sending goes through a queue, so a slow client never holds up the ranks."""

    def __init__(
        self,
        socket: web.WebSocketResponse,
        submit: Callable[[Call, Listener], asyncio.Future[CallResult]],
    ) -> None:
        self._socket = socket
        self._submit = submit
        self._send_queue: asyncio.Queue[bytes] = asyncio.Queue()
        self._unsent = 0
        #: The ranks whose output was dropped because the client reads too slowly.
        self._dropped: set[int] = set()
        self._code: Mapping[str, bytes] = {}
        self._answer: asyncio.Future[CallResult] | None = None
        self._wants_epoch = False
        self._last_received = asyncio.get_running_loop().time()

    async def serve(self) -> None:
        tasks = [asyncio.create_task(work) for work in (self._read(), self._write(), self._ping())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            if self._answer:
                self._answer.cancel()
            for task in tasks:
                task.cancel()

    def started(self, epoch: int) -> None:
        if self._wants_epoch:
            self._send(websocket.encode(websocket.STARTED, epoch=epoch))

    def printed(self, rank: int, data: bytes) -> None:
        if self._unsent > MAX_UNSENT_OUTPUT_BYTES:
            self._dropped.add(rank)
        else:
            self._report_dropped_output()
            self._send(websocket.encode(websocket.OUTPUT, [data], rank=rank))

    def _report_dropped_output(self) -> None:
        while self._dropped:
            self._send(websocket.encode(websocket.OUTPUT, [OMISSION], rank=self._dropped.pop()))

    async def _read(self) -> None:
        async for frame in self._socket:
            if frame.type is not WSMsgType.BINARY:
                return
            self._last_received = asyncio.get_running_loop().time()
            try:
                self._receive(websocket.decode(frame.data))
            except RoleUnavailable as error:
                self._send(websocket.encode_result(CallResult(ResultKind.UNAVAILABLE, str(error))))
            except (KeyError, TypeError, ValueError) as error:
                reason = f"the coordinator cannot read this call ({error!r}): upgrade the client"
                self._send(websocket.encode_result(CallResult(ResultKind.REFUSED, reason)))
            del frame  # An idle connection should not hold on to its last arguments.

    def _receive(self, message: websocket.WebSocketMessage) -> None:
        if message.type == websocket.PING:
            self._send(websocket.encode(websocket.PONG))
        elif message.type == websocket.CALL:
            if self._answer:
                raise ValueError("a connection carries one call at a time")
            call = websocket.decode_call(message, self._code)
            self._code = call.code
            self._wants_epoch = call.seen_epoch is None
            self._answer = self._submit(call, self)
            self._answer.add_done_callback(self._send_result)

    def _send_result(self, answer: asyncio.Future[CallResult]) -> None:
        self._answer = None
        if not answer.cancelled():
            self._report_dropped_output()
            self._send(websocket.encode_result(answer.result()))

    def _send(self, data: bytes) -> None:
        self._unsent += len(data)
        self._send_queue.put_nowait(data)

    async def _write(self) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                data = await self._send_queue.get()
                await self._socket.send_bytes(data)
                self._unsent -= len(data)
                del data

    async def _ping(self) -> None:
        while True:
            await asyncio.sleep(websocket.PING_SECONDS)
            if self._answer:
                if asyncio.get_running_loop().time() - self._last_received > CLIENT_TIMEOUT_SECONDS:
                    return
                self._send(websocket.encode(websocket.PING))
