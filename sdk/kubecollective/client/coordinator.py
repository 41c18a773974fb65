"""The client's connections to a group's coordinator: HTTP requests, and a WebSocket for calls.

Connecting is retried as often as needed, but only before a call is sent. Once any part of a call
has been sent, the coordinator may have accepted it, so it is never sent again.
"""

from __future__ import annotations

import dataclasses
import logging
import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlencode

from kubecollective.client import packing, stops
from kubecollective.client.call_queue import PendingCall
from kubecollective.client.locator import Endpoint, Locator
from kubecollective.client.stream import RequestRejected, Stream
from kubecollective.errors import GroupUnavailable
from kubecollective_worker.contracts import debugger, protocol, websocket
from kubecollective_worker.contracts.builtin_calls import BuiltinCall
from kubecollective_worker.contracts.calls import PYTHON, Call, CallResult, ResultKind

#: The default timeout for a group to become Ready.
WAIT_SECONDS = 900.0
#: How long to retry when the status says Ready but the coordinator cannot be reached.
_UNREACHABLE_SECONDS = 60.0
#: A coordinator pings throughout a call, so after this long without a message it is gone.
_READ_TIMEOUT_SECONDS = 30.0
_HANDSHAKE_SECONDS = 5.0
#: The coordinator enforces a call's timeout, and its error names the late ranks. The client waits
#: this much longer for that error.
_TIMEOUT_MARGIN_SECONDS = 1.0
#: A connection that has been idle for longer is pinged before a call is sent on it.
_PING_AFTER_IDLE_SECONDS = 1.0

T = TypeVar("T")


class _NotReady(Exception):
    """The coordinator answered, but a role is not ready yet."""


class CoordinatorClient:
    """Connects to a group's coordinator, and locates it again after it has moved."""

    def __init__(self, locator: Locator) -> None:
        self.locator = locator
        self._endpoint: Endpoint | None = None

    @property
    def uid(self) -> str:
        """The uid of the group that was last connected to, or "" before the first connection."""
        return self._endpoint.uid if self._endpoint else ""

    def ready_epochs(self, timeout: float) -> dict[str, int]:
        """Wait until the group is ready, and return each role's epoch."""

        def read_epochs(stream: Stream) -> dict[str, int]:
            roles = _get_report(stream)["roles"]
            for role in roles:
                why = (role.get("trouble") or {}).get("message", "")
                if role["step"] == protocol.Step.FAILED:
                    raise GroupUnavailable(f"role {role['name']} has failed: {why}")
                if role["step"] not in (protocol.Step.READY, protocol.Step.SUCCEEDED):
                    raise _NotReady(f"role {role['name']} is at the step {role['step']}. {why}")
            if not roles:
                raise _NotReady("the coordinator has not received its roles from the operator")
            return {role["name"]: role["epoch"] for role in roles}

        return self.connect(read_epochs, timeout, until_ready=True)

    def request(
        self, method: str, path: str, role: str, timeout: float, query: Mapping[str, object] = {}
    ) -> Any:
        """Send one HTTP request, at most once, and return the JSON of its response.

        It is also sent to a stalled group, because a request such as a reset may repair it.
        """

        def send(stream: Stream) -> Any:
            try:
                return stream.request(method, _path_for_role(path, role, **query), timeout)
            except TimeoutError:
                raise _RequestTimedOut from None
            except OSError as error:
                raise GroupUnavailable(f"the coordinator was lost: {error}") from None
            finally:
                stream.close()  # This ends the request, and a traceback would keep it open.

        try:
            # A port-forward opens even if nothing listens, so first check that something does.
            self.connect(_get_report, timeout, allow_stalled=True)
            return self.connect(send, timeout, allow_stalled=True)
        except _RequestTimedOut:
            raise TimeoutError(f"the coordinator did not answer within {timeout:g} s") from None

    def connect(
        self,
        handshake: Callable[[Stream], T],
        timeout: float,
        *,
        until_ready: bool = False,
        allow_stalled: bool = False,
        allow_finished: bool = False,
        cancelled: Callable[[], bool] = lambda: False,
    ) -> T:
        """Open a stream and run `handshake` on it, retrying until that succeeds.

        Returns the result of `handshake`. The stream is closed unless `handshake` keeps a reference
        to it.
        """
        start = last_unready = time.monotonic()
        endpoint = None if until_ready else self._endpoint
        while not cancelled():
            cached, why = endpoint is not None, ""
            if not cached:
                location = self.locator.locate(allow_stalled, allow_finished)
                why = location.waiting_for
                endpoint = None if until_ready and why else location.endpoint
            unready = bool(why)
            try:
                if endpoint:
                    result = handshake(Stream(endpoint.dial(_HANDSHAKE_SECONDS), endpoint.token))
                    self._endpoint = endpoint
                    return result
            except _NotReady as error:
                why, unready = str(error).strip(), True
            except RequestRejected as error:
                if not cached:
                    raise GroupUnavailable(str(error)) from None
                why = str(error)
            except OSError as error:
                why = why or f"its coordinator cannot be reached: {error}"
            endpoint, now = None, time.monotonic()
            last_unready = now if unready else last_unready
            if cached:
                continue
            if now - start >= timeout:
                raise TimeoutError(f"group {self.locator.name} is not ready: {why}")
            if now - last_unready > _UNREACHABLE_SECONDS:
                raise GroupUnavailable(f"group {self.locator.name} is Ready, but {why}")
            time.sleep(min(0.1 + (now - start) / 50, 2, start + timeout - now))
        raise GroupUnavailable("the call was not run, because the client was closed")


class _RequestTimedOut(Exception):
    """A request timed out. Unlike TimeoutError it is no OSError, so `connect` does not retry."""


class CallTransport:
    """The `call_queue.Transport` of a group: one WebSocket to one role's sequencer."""

    def __init__(self, coordinator: CoordinatorClient, role: str, uid: str, path: str = "") -> None:
        self._coordinator = coordinator
        self._role = role
        self._path = path or _path_for_role(websocket.CALLS_PATH, role)
        self._uid = uid
        self.python = ""
        self._is_earlier_release = False
        self._stream: Stream | None = None
        self._last_used = 0.0
        #: The digests of the module zips that the coordinator already has from this connection.
        self._sent_digests: frozenset[str] = frozenset()

    def exchange(self, call: Call, pending: PendingCall) -> CallResult:
        try:
            try:
                stream = self._live_stream() or self._connect(pending)
            except TimeoutError as error:
                kind = ResultKind.UNAVAILABLE if call.timeout is None else ResultKind.TIMED_OUT
                return CallResult(kind, f"it was not run, because {error}")
            if self._group_was_recreated():
                message = "the group was deleted and made again, so all its state is lost"
                return CallResult(ResultKind.REFORMED, f"{message}. This call was not run")
            if self._is_earlier_release and call.builtin == BuiltinCall.RUN_CELL:
                return CallResult(
                    ResultKind.REFUSED,
                    "this group's runtime is older than the client, and takes no cells. Upgrade "
                    "the operator, then delete the group and apply it again",
                )
            if pending.repack and self.python != PYTHON:
                call = packing.for_python(call, pending.repack, self.python)
            with pending.abort_on_cancel(stream.abort):
                return self._send_and_receive(stream, call, pending)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = None

    def _live_stream(self) -> Stream | None:
        """Return the open stream, or None if there is none or it fails a ping."""
        stream = self._stream
        if stream and (
            time.monotonic() - self._last_used > _PING_AFTER_IDLE_SECONDS or not stream.is_idle()
        ):
            try:
                self._ping(stream)
            except OSError:
                self.close()
        return self._stream

    def _ping(self, stream: Stream) -> None:
        stream.send(websocket.encode(websocket.PING), _HANDSHAKE_SECONDS)
        answer = websocket.decode(stream.receive(_HANDSHAKE_SECONDS))
        # An earlier release names none. It takes only bytecode, and checks the version itself.
        self.python = answer.fields.get("python", PYTHON)
        self._is_earlier_release = "python" not in answer.fields

    def _connect(self, pending: PendingCall) -> Stream:
        def handshake(stream: Stream) -> Stream:
            stream.upgrade(self._path, _HANDSHAKE_SECONDS)
            self._ping(stream)
            return stream

        left = pending.seconds_left()
        self._sent_digests = frozenset()
        self._stream = self._coordinator.connect(
            handshake, WAIT_SECONDS if left is None else left, cancelled=lambda: pending.cancelled
        )
        return self._stream

    def _group_was_recreated(self) -> bool:
        before, self._uid = self._uid, self._coordinator.uid
        return before not in ("", self._uid)

    def _send_and_receive(self, stream: Stream, call: Call, pending: PendingCall) -> CallResult:
        left = pending.seconds_left()
        if left == 0:
            return CallResult(ResultKind.TIMED_OUT, "it was not run")
        deadline = math.inf if left is None else time.monotonic() + left + _TIMEOUT_MARGIN_SECONDS
        outgoing = websocket.encode_call(
            dataclasses.replace(call, timeout=left), self._sent_digests
        )
        self._sent_digests = frozenset(call.code)
        return self._receive(stream, pending, deadline, outgoing)

    def _receive(
        self, stream: Stream, pending: PendingCall, deadline: float, outgoing: bytes = b""
    ) -> CallResult:
        values: list[bytes] = []
        while (timeout := min(_READ_TIMEOUT_SECONDS, deadline - time.monotonic())) > 0:
            try:
                if outgoing:
                    stream.send(outgoing, timeout)
                message = websocket.decode(stream.receive(timeout))
            except OSError as error:
                if time.monotonic() >= deadline:
                    break
                self.close()
                why = "the client was closed" if pending.cancelled else error
                return CallResult(
                    ResultKind.UNAVAILABLE,
                    f"the coordinator was lost during this call, which may have run: {why}",
                )
            outgoing = websocket.encode(websocket.PONG) if message.type == websocket.PING else b""
            if message.type == websocket.RESULT:
                self._last_used = time.monotonic()
                return websocket.decode_result(message, values)
            if message.type == websocket.VALUES:
                values += message.blobs
            elif message.type in (websocket.OUTPUT, websocket.OUTPUTS):
                for rank, data in websocket.decode_output(message):
                    pending.lines.add(rank, data)
                    if debugger.NOTICE_MARK in data:
                        pending.stops.append(stops.Stop(self._coordinator, self._role, rank))
                if pending.stops and stops.may_prompt():
                    rest = partial(self._receive, stream, pending, deadline)
                    return stops.prompt_during(rest, pending.stops, stream.abort)
            elif message.type == websocket.STARTED:
                pending.epoch = message.fields["epoch"]
            elif message.type == websocket.WAITING:
                logging.getLogger("kubecollective").warning(
                    "Waiting for the detached run of `%s`. `kubectl collective stop %s` ends it.",
                    message.fields["command"],
                    self._coordinator.locator.name,
                )
        self.close()
        return CallResult(
            ResultKind.TIMED_OUT, "the coordinator did not answer in time. It may have run"
        )


def _get_report(stream: Stream) -> Any:
    return stream.request("GET", protocol.REPORT_PATH, _HANDSHAKE_SECONDS)


def _path_for_role(path: str, role: str, **query: object) -> str:
    query |= {"role": role} if role else {}
    return f"{path}?{urlencode(query)}" if query else path
