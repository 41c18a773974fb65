"""Reaches a group's coordinator, wherever it is now, and carries calls to it.

A connection is made again as often as it takes, but only before a call is sent. Once any of a call
has left, it may have been accepted, and it is never sent again.
"""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlencode

from kubecollective.client.call_queue import PendingCall
from kubecollective.client.locator import Endpoint, Locator
from kubecollective.client.stream import Rejected, Stream
from kubecollective.errors import GroupUnavailable
from kubecollective_worker.contracts import protocol, websocket
from kubecollective_worker.contracts.calls import Call, CallResult, ResultKind

#: How long to wait for a group that is on its way to Ready, unless the caller says.
WAIT_SECONDS = 900.0
#: How long a group may be called Ready while its coordinator cannot be reached.
_UNREACHABLE_SECONDS = 60.0
#: A coordinator pings throughout a call, so this much silence means that it is gone.
_SILENCE_SECONDS = 30.0
_GREETING_SECONDS = 5.0
#: The coordinator enforces a call's timeout, and can say which ranks were late. It gets this long.
_LEEWAY_SECONDS = 1.0
#: A connection that has rested for longer is tested before a call is entrusted to it.
_TRUSTED_SECONDS = 1.0

T = TypeVar("T")


class _NotYet(Exception):
    pass


class Coordinator:
    def __init__(self, locator: Locator) -> None:
        self.locator = locator
        self._endpoint: Endpoint | None = None

    @property
    def uid(self) -> str:
        """That of the group last reached."""
        return self._endpoint.uid if self._endpoint else ""

    def ready_epochs(self, timeout: float) -> dict[str, int]:
        """Wait until the group is ready, and return each role's epoch."""

        def ask(stream: Stream) -> dict[str, int]:
            roles = stream.request("GET", protocol.REPORT_PATH, _GREETING_SECONDS)["roles"]
            for role in roles:
                why = (role.get("trouble") or {}).get("message", "")
                if role["step"] == protocol.Step.FAILED:
                    raise GroupUnavailable(f"role {role['name']} has failed: {why}")
                if role["step"] not in (protocol.Step.READY, protocol.Step.SUCCEEDED):
                    raise _NotYet(f"role {role['name']} is at the step {role['step']}. {why}")
            if not roles:
                raise _NotYet("the coordinator has not heard from the operator")
            return {role["name"]: role["epoch"] for role in roles}

        return self.reach(ask, timeout, until_ready=True)

    def request(self, method: str, path: str, role: str, timeout: float) -> Any:
        """Make one request, once. A stalled group is asked too: that may be what mends it."""

        def knock(stream: Stream) -> None:
            stream.request("GET", protocol.REPORT_PATH, _GREETING_SECONDS)

        def ask(stream: Stream) -> Any:
            try:
                return stream.request(method, _for_role(path, role), timeout)
            except TimeoutError:
                raise _Expired from None
            except OSError as error:
                raise GroupUnavailable(f"the coordinator was lost: {error}") from None

        try:
            # A port-forward opens even if nothing listens, so first see that something does.
            self.reach(knock, timeout, despite_stall=True)
            return self.reach(ask, timeout, despite_stall=True)
        except _Expired:
            raise TimeoutError(f"the coordinator did not answer within {timeout:g} s") from None

    def reach(
        self,
        greet: Callable[[Stream], T],
        timeout: float,
        *,
        until_ready: bool = False,
        despite_stall: bool = False,
        cancelled: Callable[[], bool] = lambda: False,
    ) -> T:
        """Connect and greet until that works. The stream lasts as long as `greet` keeps it."""
        start = last_excuse = time.monotonic()
        endpoint = None if until_ready else self._endpoint
        while not cancelled():
            remembered, why = endpoint is not None, ""
            if not remembered:
                sighting = self.locator.look(despite_stall)
                why = sighting.waiting
                endpoint = None if until_ready and why else sighting.endpoint
            excused = bool(why)
            try:
                if endpoint:
                    greeted = greet(Stream(endpoint.dial(_GREETING_SECONDS), endpoint.token))
                    self._endpoint = endpoint
                    return greeted
            except _NotYet as error:
                why, excused = str(error).strip(), True
            except Rejected as error:
                if not remembered:
                    raise GroupUnavailable(str(error)) from None
                why = str(error)
            except OSError as error:
                why = why or f"its coordinator cannot be reached: {error}"
            endpoint, now = None, time.monotonic()
            last_excuse = now if excused else last_excuse
            if remembered:
                continue
            if now - start >= timeout:
                raise TimeoutError(f"group {self.locator.name} is not ready: {why}")
            if now - last_excuse > _UNREACHABLE_SECONDS:
                raise GroupUnavailable(f"group {self.locator.name} is Ready, but {why}")
            time.sleep(min(0.1 + (now - start) / 50, 2, start + timeout - now))
        raise GroupUnavailable("the call was not run, because the client was closed")


class _Expired(Exception):
    """Unlike TimeoutError, this is no OSError, and so is not a reason to try again."""


class CallTransport:
    """One WebSocket to one role's sequencer."""

    def __init__(self, coordinator: Coordinator, role: str, uid: str) -> None:
        self._coordinator = coordinator
        self._path = _for_role(websocket.CALLS_PATH, role)
        self._uid = uid
        self._stream: Stream | None = None
        self._used = 0.0
        #: The digests of the code that the other end holds.
        self._held: frozenset[str] = frozenset()

    def exchange(self, call: Call, pending: PendingCall) -> CallResult:
        try:
            try:
                stream = self._tested_stream() or self._connect(pending)
            except TimeoutError as error:
                kind = ResultKind.UNAVAILABLE if call.timeout is None else ResultKind.TIMED_OUT
                return CallResult(kind, f"it was not run, because {error}")
            if self._replaced():
                message = "the group was deleted and made again, so all its state is lost"
                return CallResult(ResultKind.REFORMED, f"{message}. This call was not run")
            with pending.aborted_by(stream.abort):
                return self._converse(stream, call, pending)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = None

    def _tested_stream(self) -> Stream | None:
        stream = self._stream
        if stream and (time.monotonic() - self._used > _TRUSTED_SECONDS or not stream.is_quiet()):
            try:
                stream.send(websocket.encode(websocket.PING), _GREETING_SECONDS)
                stream.receive(_GREETING_SECONDS)
            except OSError:
                self.close()
        return self._stream

    def _connect(self, pending: PendingCall) -> Stream:
        def greet(stream: Stream) -> Stream:
            stream.upgrade(self._path, _GREETING_SECONDS)
            return stream

        left = pending.seconds_left()
        self._held = frozenset()
        self._stream = self._coordinator.reach(
            greet, WAIT_SECONDS if left is None else left, cancelled=lambda: pending.cancelled
        )
        return self._stream

    def _replaced(self) -> bool:
        before, self._uid = self._uid, self._coordinator.uid
        return before not in ("", self._uid)

    def _converse(self, stream: Stream, call: Call, pending: PendingCall) -> CallResult:
        left = pending.seconds_left()
        if left == 0:
            return CallResult(ResultKind.TIMED_OUT, "it was not run")
        deadline = math.inf if left is None else time.monotonic() + left + _LEEWAY_SECONDS
        outgoing = websocket.encode_call(dataclasses.replace(call, timeout=left), self._held)
        self._held = frozenset(call.code)
        while (patience := min(_SILENCE_SECONDS, deadline - time.monotonic())) > 0:
            try:
                if outgoing:
                    stream.send(outgoing, patience)
                message = websocket.decode(stream.receive(patience))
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
                self._used = time.monotonic()
                return websocket.decode_result(message)
            if message.type == websocket.OUTPUT:
                pending.lines.add(message.fields["rank"], message.blobs[0])
            elif message.type == websocket.STARTED:
                pending.epoch = message.fields["epoch"]
        self.close()
        return CallResult(
            ResultKind.TIMED_OUT, "the coordinator did not answer in time. It may have run"
        )


def _for_role(path: str, role: str) -> str:
    return f"{path}?{urlencode({'role': role})}" if role else path
