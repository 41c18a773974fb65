"""What the collectives need from a transport between pods, and how the one through Ray gives it."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol, cast

from .group_state import POLL_SECONDS, GroupState
from .ipc import Bytes
from .layout import Layout
from .segment import RELAY_CHUNK_BYTES
from .transport import PointToPointTransport, RecvRequest

if TYPE_CHECKING:
    from .gateway import RelayCall

#: A rank in another pod, and the memory to send to it or to fill from it. It is never empty.
Message = tuple[int, memoryview]
#: Blocks until some messages have been sent and received.
Wait = Callable[[], None]

_CALLS_IN_FLIGHT = 8


class Channel(Protocol):
    """Carries the messages of one collective at a time. Those between two ranks keep their order.

    A wait raises if a peer has missed the collective, the timeout passes, or the group is aborted.
    """

    #: As a group's status names it.
    name: str
    #: Whether any rank may use it. If not, only leaders do.
    direct: bool
    #: The size of message, and the number of them at once, beyond which it gets no faster.
    best_bytes: int
    best_in_flight: int

    def start(self, sends: Sequence[Message], receives: Sequence[Message]) -> Wait:
        """Start messages whose sizes both ends know. Leave their memory alone until the wait."""

    def exchange(self, peer: int, data: Bytes | None, receive: bool) -> Bytes:
        """Send `data`, and if asked, return what `peer` sends. That lasts until the next call."""

    def finish(self) -> None:
        """End the collective. All that was sent then arrives, even if this process exits."""


class RayChannel:
    """A `Channel` of Ray calls to the other pods' relays. A send copies its data at once."""

    name = "Ray"
    direct = False
    best_bytes = RELAY_CHUNK_BYTES
    best_in_flight = 4

    def __init__(self, layout: Layout, state: GroupState, transport: PointToPointTransport) -> None:
        self._layout = layout
        self._state = state
        self._transport = transport
        self._in_flight: collections.deque[RelayCall] = collections.deque()

    def start(self, sends: Sequence[Message], receives: Sequence[Message]) -> Wait:
        requests = [self._post_recv(peer, into) for peer, into in receives]
        for peer, data in sends:
            self._send(peer, data)
        return functools.partial(self._wait, requests)

    def exchange(self, peer: int, data: Bytes | None, receive: bool) -> Bytes:
        if data is not None:
            self._send(peer, memoryview(data))
        if not receive:
            return b""
        self._wait([request := self._post_recv(peer, None)])
        return cast(memoryview, request.buffer)

    def finish(self) -> None:
        self._flush(keep=0)

    def _flush(self, keep: int) -> None:
        while len(self._in_flight) > keep:
            client, call = self._in_flight[0]
            self._state.wait(
                functools.partial(client.wait_done, call), lambda: "another pod's relay"
            )
            self._in_flight.popleft()

    def _tag(self) -> tuple[str, int]:
        return "collective", self._state.entered

    def _send(self, peer: int, data: memoryview) -> None:
        self._in_flight += self._transport.start_send(peer, self._tag(), data)
        self._flush(keep=_CALLS_IN_FLIGHT)

    def _post_recv(self, peer: int, into: memoryview | None) -> RecvRequest:
        return self._transport.post_recv(RecvRequest(peer, self._tag(), into))

    def _wait(self, requests: Sequence[RecvRequest]) -> None:
        for request in requests:
            source = cast(int, request.source)
            self._state.wait(
                functools.partial(request.pending.acquire, timeout=POLL_SECONDS),
                functools.partial(self._layout.name_pod_of, source),
            )
            if request.error:
                self._state.check_collective()  # which names the first rank to exit
                raise self._state.blame(source) if source in self._state.exited else request.error
