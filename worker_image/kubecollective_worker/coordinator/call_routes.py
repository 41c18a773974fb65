"""The WebSocket route on which clients make calls. `contracts.websocket` has the messages."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from aiohttp import WSCloseCode, WSMsgType, web

from kubecollective_worker.contracts import streams, websocket
from kubecollective_worker.contracts.calls import PYTHON, Call, CallResult, ResultKind
from kubecollective_worker.contracts.errors import RoleUnavailable
from kubecollective_worker.contracts.limits import MAX_UNSENT_OUTPUT_BYTES, OUTPUT_PIECE_BYTES
from kubecollective_worker.contracts.runs import START_PATH
from kubecollective_worker.coordinator.run_routes import DetachedRuns
from kubecollective_worker.sequencing.interface import Ranks
from kubecollective_worker.sequencing.multi_role import MultiRoleCalls
from kubecollective_worker.sequencing.output import OMISSION
from kubecollective_worker.sequencing.sequencer import Sequencer

#: A client that answers no ping for this long is gone, though its connection never closed.
CLIENT_TIMEOUT_SECONDS = 60.0

R = TypeVar("R", bound=Ranks)


def add_routes(
    app: web.Application,
    lookup: Callable[[str], R],
    multi_role: MultiRoleCalls | None = None,
    on_idle: Callable[[R], None] = lambda _: None,
    runs: DetachedRuns | None = None,
) -> Callable[[], float]:
    """Add the route, and return a function that tells when any role last had a call.

    `lookup` must always give the same object for a role, also when an empty name selects it.
    """
    sequencers: dict[int, Sequencer] = {}
    sockets: set[web.WebSocketResponse] = set()

    def sequencer_for(role: str) -> Sequencer:
        ranks = lookup(role)
        if id(ranks) not in sequencers:
            sequencers[id(ranks)] = Sequencer(ranks, on_idle=partial(on_idle, ranks))
        return sequencers[id(ranks)]

    def submit(
        request: web.Request, call: Call, client: _ClientConnection
    ) -> asyncio.Future[CallResult]:
        role = request.query.get("role", "")
        sequencer = sequencer_for(role)
        if runs and request.path == START_PATH:
            accepted: asyncio.Future[CallResult] = asyncio.Future()
            accepted.set_result(runs.start(request.query, call, sequencer))
            return accepted
        if runs and (ahead := runs.unfinished(role)):
            client.waits_for(ahead.command)
        if call.multi_role_id and multi_role:
            return multi_role.submit(call, sequencer, client)
        return sequencer.submit(call, client)

    async def serve(request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(
            compress=False, max_msg_size=websocket.MAX_CALL_BYTES, timeout=1
        )
        await socket.prepare(request)
        sockets.add(socket)
        try:
            await _ClientConnection(socket, partial(submit, request)).serve()
        finally:
            sockets.discard(socket)
        return socket

    async def close_sockets(_: web.Application) -> None:
        await asyncio.gather(*(socket.close(code=WSCloseCode.GOING_AWAY) for socket in sockets))

    app.router.add_get(websocket.CALLS_PATH, serve)
    if runs:
        app.router.add_get(START_PATH, serve)
    app.on_shutdown.append(close_sockets)
    return lambda: max((each.last_call() for each in sequencers.values()), default=0.0)


@dataclass
class _Output:
    """Pieces of output that wait for a client, and will travel together."""

    ranks: list[int] = field(default_factory=list)
    pieces: list[bytes] = field(default_factory=list)
    size: int = 0


class _ClientConnection:
    """One connection. Sending goes through a queue, so a slow client never holds up the ranks."""

    def __init__(
        self,
        socket: web.WebSocketResponse,
        submit: Callable[[Call, _ClientConnection], asyncio.Future[CallResult]],
    ) -> None:
        self._socket = socket
        self._submit = submit
        #: Messages that may be encoded only when their turn comes.
        self._send_queue: asyncio.Queue[Iterable[bytes]] = asyncio.Queue()
        #: The last output in the queue, for as long as more can be added to it.
        self._output: _Output | None = None
        self._unsent = 0
        self._takes_batches = self._takes_marks = False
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

    def waits_for(self, command: str) -> None:
        self._send(websocket.encode(websocket.WAITING, command=command))

    def started(self, epoch: int) -> None:
        if self._wants_epoch:
            self._send(websocket.encode(websocket.STARTED, epoch=epoch))

    def printed(self, rank: int, data: bytes) -> None:
        if self._unsent > MAX_UNSENT_OUTPUT_BYTES:
            self._dropped.add(rank)
        else:
            self._report_dropped_output()
            self._send_output(rank, data if self._takes_marks else streams.unmarked(data))

    def _report_dropped_output(self) -> None:
        while self._dropped:
            self._send_output(self._dropped.pop(), OMISSION)

    def _send_output(self, rank: int, data: bytes) -> None:
        if self._output is None or self._output.size >= websocket.BATCH_BYTES:
            self._output = _Output()
            self._send_queue.put_nowait(self._encode_output(self._output))
        self._output.ranks.append(rank)
        self._output.pieces.append(data)
        self._output.size += len(data) + OUTPUT_PIECE_BYTES
        self._unsent += len(data) + OUTPUT_PIECE_BYTES

    def _encode_output(self, output: _Output) -> Iterator[bytes]:
        if output is self._output:
            self._output = None
        if self._takes_batches:
            yield websocket.encode(websocket.OUTPUTS, output.pieces, ranks=output.ranks)
        else:
            for rank, data in zip(output.ranks, output.pieces, strict=True):
                yield websocket.encode(websocket.OUTPUT, [data], rank=rank)
        self._unsent -= output.size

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
            self._send(websocket.encode(websocket.PONG, python=PYTHON))
        elif message.type == websocket.CALL:
            if self._answer:
                raise ValueError("a connection carries one call at a time")
            call = websocket.decode_call(message, self._code)
            self._code = call.code
            self._takes_batches = bool(message.fields.get("batches"))
            self._takes_marks = bool(message.fields.get("streams"))
            self._wants_epoch = call.seen_epoch is None
            self._answer = self._submit(call, self)
            self._answer.add_done_callback(self._send_result)

    def _send_result(self, answer: asyncio.Future[CallResult]) -> None:
        self._answer = None
        if answer.cancelled():
            return
        self._report_dropped_output()
        self._output = None  # The next call's output must not overtake this result.
        if self._takes_batches:
            self._send_queue.put_nowait(websocket.encode_result_in_parts(answer.result()))
        else:
            self._send(websocket.encode_result(answer.result()))

    def _send(self, data: bytes) -> None:
        self._send_queue.put_nowait([data])

    async def _write(self) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                await self._write_all(await self._send_queue.get())

    async def _write_all(self, messages: Iterable[bytes]) -> None:
        for data in messages:
            await self._socket.send_bytes(data)

    async def _ping(self) -> None:
        while True:
            await asyncio.sleep(websocket.PING_SECONDS)
            if self._answer:
                if asyncio.get_running_loop().time() - self._last_received > CLIENT_TIMEOUT_SECONDS:
                    return
                self._send(websocket.encode(websocket.PING))
