"""Tagged messages between any two ranks, and the news of ranks that have left.

A thread empties the rank's inbox all the time, so a send never waits for its receive and the relay
never waits for a slow rank. A message goes straight into the buffer of a receive that is already
posted, and is kept in memory otherwise.
"""

from __future__ import annotations

import collections
import socket
import sys
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

from .layout import Layout
from .mail import Bytes, Envelope, Inbox, Outbox, Premises
from .roster import Departure, Roster
from .segment import BROKEN, RELAY_CELL_BYTES, STATE

if TYPE_CHECKING:
    from .gateway import Call, Gateway

_CHUNKS_IN_FLIGHT = 4


@dataclass(eq=False)
class Receipt:
    """A posted receive. With no `buffer` it takes a message of any size, and then has one."""

    source: int | None
    tag: Hashable
    buffer: memoryview | None = None
    content: str = ""
    on_done: Callable[[Receipt], None] | None = None
    error: Exception | None = None
    pending: threading.Lock = field(default_factory=threading.Lock)  # held until it is done

    def matches(self, envelope: Envelope) -> bool:
        return self.tag == envelope.tag and self.source in (None, envelope.source)

    def fits(self, envelope: Envelope) -> bool:
        return self.content == envelope.content and (
            self.buffer is None or len(self.buffer) == envelope.total
        )

    def finish(self) -> None:
        self.pending.release()
        if self.on_done:
            self.on_done(self)


@dataclass(eq=False)
class _Message:
    envelope: Envelope
    buffer: memoryview
    receipt: Receipt | None
    filled: int = 0


class Postman:
    def __init__(
        self,
        layout: Layout,
        roster: Roster,
        premises: Premises,
        reader: socket.socket,
        gateway: Gateway | None,
    ) -> None:
        self._layout = layout
        self._roster = roster
        self._premises = premises
        self._gateway = gateway

        self._send_lock = threading.Lock()
        self._outbox = Outbox(premises)
        self._sent: collections.Counter[int] = collections.Counter()

        # Buffers belong to callers who may free them after an error. So they are written only
        # under this lock, and never once the roster says broken.
        self._lock = threading.Lock()
        self._posted: list[Receipt] = []
        self._arriving: dict[int, _Message] = {}
        self._unclaimed: list[_Message] = []
        self._received: collections.Counter[int] = collections.Counter()
        others = [index for index in range(len(premises.doors)) if index != premises.index]
        self._inbox = Inbox(premises, reader, others)
        self._thread = threading.Thread(target=self._serve, name="ray-postman", daemon=True)
        self._thread.start()

    def send(self, destination: int, tag: Hashable, data: memoryview, content: str = "") -> None:
        """Return once the message will arrive even if this process exits."""
        check = self._patience(destination)
        self._roster.check_usable()
        if destination in self._roster.departed:
            raise self._roster.gone(destination)
        for line, call in self.start_send(destination, tag, data, content):
            while not line.settled(call):
                check()

    def start_send(
        self, destination: int, tag: Hashable, data: memoryview, content: str = ""
    ) -> list[Call]:
        """Copy the message out, and return the calls through Ray that are still under way."""
        layout, check = self._layout, self._patience(destination)
        pod = layout.pod_of[destination]
        gateway = self._gateway if pod != layout.pod else None
        index = layout.neighbours.index(destination) if pod == layout.pod else -1
        step = RELAY_CELL_BYTES if gateway else self._outbox.capacity
        calls: list[Call] = []
        with self._send_lock:
            self._sent[destination] += 1
            heading = (layout.rank, destination, tag, self._sent[destination], content, len(data))
            for offset in range(0, len(data) or 1, step):
                envelope, chunk = Envelope(*heading, offset), data[offset : offset + step]
                if gateway:
                    calls.append(gateway.send(pod, envelope, chunk))
                    while len(calls) > _CHUNKS_IN_FLIGHT:
                        if calls[0][0].settled(calls[0][1]):
                            del calls[0]
                        check()
                elif not self._outbox.post(index, envelope, [chunk], check):
                    raise RuntimeError(f"A peer is gone: rank {destination} cannot be reached.")
        return calls

    def expect(self, receipt: Receipt) -> Receipt:
        receipt.pending.acquire()
        with self._lock:
            self._roster.check_usable()
            message = next((m for m in self._unclaimed if receipt.matches(m.envelope)), None)
            if message:
                self._unclaimed.remove(message)
                self._hand_over(message, receipt)
            elif (error := self._hopeless(receipt)) is not None:
                receipt.error = error
            else:
                self._posted.append(receipt)
                return receipt
        receipt.finish()
        return receipt

    def leave(self, state: int, reason: str) -> None:
        """Take this rank out of the group, and fail its receives. The first reason stands."""
        with self._lock:
            if self._roster.broken:
                return
            self._roster.broken = reason
            self._premises.segment.seats[self._premises.index].counters[STATE] = state
            self._inbox.hang_up()
            failed = self._posted + [m.receipt for m in self._arriving.values() if m.receipt]
            self._posted, self._arriving, self._unclaimed = [], {}, []
        for receipt in failed:
            receipt.error = RuntimeError(reason)
            receipt.finish()

    def join(self) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _patience(self, destination: int) -> Callable[[], None]:
        deadline = time.monotonic() + self._roster.timeout

        def check() -> None:
            self._roster.check_usable()
            if time.monotonic() > deadline:
                raise RuntimeError(f"Timed out: rank {destination} takes no messages.")

        return check

    def _serve(self) -> None:
        try:
            while not self._roster.broken:
                closed = self._inbox.wait()
                for envelope, data, cell in self._inbox.drain():
                    with self._lock:
                        if self._roster.broken:
                            return
                        done = self._sort(envelope, data)
                        if cell:
                            cell.free.post()
                    for receipt in done:
                        receipt.finish()
                for index in closed:
                    with self._lock:
                        done = self._hung_up(index)
                    for receipt in done:
                        receipt.finish()
        except Exception as error:  # such as no memory for a message: nobody may wait for ever
            self.leave(BROKEN, f"Rank {self._layout.rank} can no longer receive: {error!r}")

    def _sort(self, envelope: Envelope, data: Bytes) -> list[Receipt]:
        """File one chunk, and return the receipts that it ends."""
        source = envelope.source
        if envelope.destination is None:
            return self._record(*cast("tuple[Sequence[int], Departure]", envelope.tag))
        if source in self._roster.departed:
            return []
        if source not in self._arriving:
            self._received[source] += 1
            self._arriving[source] = self._open(envelope)
        message = self._arriving[source]
        if (envelope.number, envelope.offset) != (self._received[source], message.filled):
            return self._record([source], Departure(0, "sent a message that was lost on the way"))
        message.buffer[message.filled : message.filled + len(data)] = data
        message.filled += len(data)
        if message.filled < envelope.total:
            return []
        del self._arriving[source]
        if receipt := message.receipt or self._claim(envelope):
            self._hand_over(message, receipt)
            return [receipt]
        self._unclaimed.append(message)
        return []

    def _open(self, envelope: Envelope) -> _Message:
        receipt = self._claim(envelope)
        if receipt and receipt.buffer is not None and receipt.fits(envelope):
            return _Message(envelope, receipt.buffer, receipt)
        return _Message(envelope, memoryview(bytearray(envelope.total)), receipt)

    def _claim(self, envelope: Envelope) -> Receipt | None:
        receipt = next((each for each in self._posted if each.matches(envelope)), None)
        if receipt:
            self._posted.remove(receipt)
        return receipt

    def _hand_over(self, message: _Message, receipt: Receipt) -> None:
        envelope = message.envelope
        receipt.source = envelope.source
        if not receipt.fits(envelope):
            receipt.error = RuntimeError(
                f"Ranks disagree on a message: rank {envelope.source} sent {envelope.content}, "
                f"but rank {self._layout.rank} expected {receipt.content}."
            )
        elif receipt.buffer is None:
            receipt.buffer = message.buffer
        elif receipt.buffer is not message.buffer:
            receipt.buffer[:] = message.buffer

    def _hung_up(self, index: int) -> list[Receipt]:
        neighbours = self._layout.neighbours
        if index < len(neighbours):
            return self._record([neighbours[index]], self._premises.departure(index))
        # The gateway is gone. The leader's own departure decides which collectives fail.
        remote = [rank for rank in self._layout.pod_of if rank not in neighbours]
        how = f"cannot be reached without rank {neighbours[0]}, which led this pod"
        return self._record(remote, Departure(sys.maxsize, how))

    def _record(self, ranks: Sequence[int], departure: Departure) -> list[Receipt]:
        failed = []
        for rank in ranks:
            self._roster.record(rank, departure)
            if (message := self._arriving.pop(rank, None)) and message.receipt:
                message.receipt.error = self._roster.gone(rank)
                failed.append(message.receipt)
        for receipt in self._posted:
            receipt.error = self._hopeless(receipt)
        failed += [receipt for receipt in self._posted if receipt.error]
        self._posted = [receipt for receipt in self._posted if not receipt.error]
        return failed

    def _hopeless(self, receipt: Receipt) -> Exception | None:
        departed = self._roster.departed
        if receipt.source is not None:
            return self._roster.gone(receipt.source) if receipt.source in departed else None
        nobody_left = len(departed) == self._layout.world_size - 1
        for rank, departure in departed.items():
            if nobody_left or not departure.orderly:
                return self._roster.gone(rank)
        return None
