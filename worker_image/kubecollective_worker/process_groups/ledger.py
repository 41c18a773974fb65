"""Records the operations that one rank begins on one process group, and which call began each.

Operations pair up by position: a group's nth collective with every member's nth, and the nth send
on a route (sender, receiver and tag) with that route's nth receive. Each position is folded into a
checksum with the id of its call, so the record stays small. `sequencing.pairing` compares them.
"""

from __future__ import annotations

import hashlib
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from kubecollective_worker.contracts.calls import Run, Tally
from kubecollective_worker.contracts.errors import LeftoverThread, LostLink, LostProcessGroup
from kubecollective_worker.process_groups import origins
from kubecollective_worker.process_groups.origins import Call, Origin

#: A call with more routes than this reports only their checksum, which names no rank.
_MAX_ROUTES = 32
#: Tags share this many counters of positions, so that ever new tags take no more memory.
_TAG_CLASSES = 251


class Kind(Enum):
    #: A role's own process group. A thread that has outlived its call is refused on it, and
    #: whatever else is begun on it during a call must pair by that call's end.
    ROLE = auto()
    #: One made from that. While no call uses it, threads may, across the ends of calls.
    SUBGROUP = auto()
    #: As a subgroup, but separate calls of different roles may pair on it. So its tally covers only
    #: the latest call, and it also knows which of that call's operations have not ended.
    LINK = auto()


class _Message(NamedTuple):
    sends: bool
    #: A rank within the group. None for a receive from any rank.
    peer: int | None
    tag: Hashable
    call: str


@dataclass
class _Sums:
    """The fields are those of `Tally`."""

    collectives: int = 0
    collective_origins: int = 0
    messages: int = 0
    message_origins: int = 0
    #: The call that began the latest collective. The checksum changes only when this does.
    latest: str | None = None


class Ledger:
    """Any thread may use it. It holds no reference to its group, whose hook holds one to it."""

    def __init__(self, rank: int, size: int, kind: Kind, kept: bool = False) -> None:
        """`kept` is for a subgroup of an earlier epoch, whose threads have lost their places."""
        self.kind = kind
        #: Once the group is destroyed: the message with which its operations are refused.
        self.lost = ""
        #: The name of a thread that was refused, until a caller has been told.
        self.refused_thread = ""
        self._rank, self._size = rank, size
        self._first_origin = origins.next_number() if kept else 0
        self._lock = threading.RLock()
        #: Stands for threads of unknown origin: the running call, or between calls, one of its own.
        #: None while the runtime verifies the group.
        self._present: Origin | None = None
        self._sums = _Sums()
        self._collectives = 0
        self._positions: Counter[tuple[int, int, int, bool]] = Counter()
        #: Receives from any rank, with their works. They are recorded once their sender is known.
        self._from_any: list[tuple[_Message, Any]] = []
        #: By sequence, and whether it is this rank's sends. The one that was used last is last.
        self._runs: dict[tuple[tuple[int, ...], bool], Run] = {}
        self._has_served_threads = False
        # The rest is about the latest call.
        #: How many collectives any thread has begun since it began.
        self.seen_in_call = 0
        self._used = self._used_by_ended_thread = False
        self._threads: set[Origin] = set()
        self._routes: dict[int, int] = {}
        self._works: deque[tuple[Origin, Any]] = deque()

    def begin_call(self, call: str) -> None:
        """What is begun from here on is begun during this call, or for "", between calls."""
        with self._lock:
            self._record_senders()
            self._present = Origin(Call(call))
            self.seen_in_call = 0
            self._used = self._used_by_ended_thread = False
            self._threads, self._routes, self._works = set(), {}, deque()
            if self.kind is Kind.LINK:
                self._sums = _Sums()

    def close(self, why: str) -> None:
        """Make each later operation raise, with this message."""
        with self._lock:
            self.lost, self._from_any, self._works = why, [], deque()

    def collective(self, tallied: bool = True) -> None:
        """Admit a collective that this thread is about to begin, and record it if `tallied`."""
        with self._lock:
            if (origin := self._admit()) is None:
                return
            self.seen_in_call += 1
            if not tallied:
                return
            sums = self._sums
            if origin.call.id != sums.latest:
                sums.latest = origin.call.id
                sums.collective_origins += _digest(self._collectives, origin.call.id)
            sums.collectives += 1
            self._extend_run((), True, origin.call.id, self._collectives, 1)
            self._collectives += 1

    def message(
        self, sends: bool, peer: int | None, tag: Hashable, begin: Callable[[], Any]
    ) -> Any:
        """Record a send or a receive, and return the work that `begin` gives for it."""
        with self._lock:
            origin = self._admit()
            message = origin and _Message(sends, peer, tag, origin.call.id)
            if message and peer is not None:
                self._record_senders()
                self._record(message, 1)
        try:
            work = begin()
        except Exception:  # The backend has refused its arguments, so it has no position.
            if message and peer is not None:
                with self._lock:
                    self._record(message, -1)
            raise
        if message and peer is None:
            with self._lock:
                self._record_senders()
                self._from_any.append((message, work))
        self.begun(work)
        return work

    def begun(self, work: Any) -> None:
        """On a link, keep the work of the operation that this thread has just begun, if any."""
        if self.kind is not Kind.LINK or work is None or self._present is None:
            return
        with self._lock:
            while self._works and self._works[0][1].is_completed():
                self._works.popleft()
            if (origin := origins.current() or self._present).call.id == self._present.call.id:
                self._works.append((origin, work))

    def unfinished(self) -> bool:
        """Whether the call has left an operation on the link that no thread of its waits for."""
        with self._lock:
            self._works = deque(each for each in self._works if not each[1].is_completed())
            return any(not origin.in_background for origin, _ in self._works)

    def collectives_in_call(self) -> int | None:
        """How many collectives have begun in this epoch, or None if the call has not used it.

        Where they are not tallied, it is how many have begun in this call.
        """
        return (self._collectives or self.seen_in_call) if self._used else None

    def tally(self) -> Tally:
        with self._lock:
            self._record_senders()
            self._forget_ended_threads()
            sums, routes = self._sums, self._routes
            messages = sums.messages
            if self._from_any:  # With no sender, they match no send.
                messages -= (route := _digest(None, self._rank))
                routes = routes | {route: -len(self._from_any)}
            return Tally(
                self._size,
                self._used or self._used_by_ended_thread,
                sums.collectives,
                sums.collective_origins,
                messages,
                sums.message_origins,
                dict(routes) if len(routes) <= _MAX_ROUTES else None,
                by_threads=self._used_by_ended_thread and not self._used,
                runs=tuple(self._runs.values()) if self._has_served_threads else (),
            )

    def _admit(self) -> Origin | None:
        """The origin of this thread's operation, or None for the runtime's verification."""
        if self.lost:
            raise (LostLink if self.kind is Kind.LINK else LostProcessGroup)(self.lost)
        origin, present = origins.current(), self._present
        if origin and origin.number < self._first_origin:
            raise LeftoverThread(
                "the role has formed again since this thread began, so its operations on this "
                "process group would not pair with those of its peers. Start a new thread"
            )
        outlived = origin is not None and origin.call.ended and self.kind is Kind.ROLE
        if origin and (outlived or present is None):
            if outlived and not origin.refused:
                origin.refused, self.refused_thread = True, threading.current_thread().name
            raise LeftoverThread(
                "a thread that an earlier call left running must not use this process group"
                + (f". {LeftoverThread.ADVICE}" if outlived else " while the ranks verify it")
            )
        if present is None:
            return None
        origin = origin or present
        self._has_served_threads |= origin.in_background
        if self.kind is Kind.ROLE or (
            origin.call.id == present.call.id and not origin.in_background
        ):
            self._used = True
        elif origin.call.id == present.call.id and origin not in self._threads:
            self._forget_ended_threads()
            self._threads.add(origin)
        return origin

    def _forget_ended_threads(self) -> None:
        """What a thread has done that ended within its call, the call has done."""
        running = {origin for origin in self._threads if origin.in_background}
        self._used_by_ended_thread |= running != self._threads
        self._threads = running

    def _record_senders(self) -> None:
        waiting, self._from_any = self._from_any, []
        for message, work in waiting:
            if work.is_completed():
                self._record(message._replace(peer=work._source_rank()), 1)
            else:
                self._from_any.append((message, work))

    def _record(self, message: _Message, count: int) -> None:
        """Add a message, or with a `count` of -1, take the latest one back."""
        assert message.peer is not None
        ends = (self._rank, message.peer) if message.sends else (message.peer, self._rank)
        route = _digest(*ends, message.tag)
        counter = (*ends, route % _TAG_CLASSES, message.sends)
        position = self._positions[counter] + max(count, 0)
        self._extend_run(counter[:3], message.sends, message.call, self._positions[counter], count)
        self._positions[counter] += count
        sign = count if message.sends else -count
        self._sums.messages += sign * route
        self._sums.message_origins += sign * _digest(*counter[:3], position, message.call)
        if len(self._routes) <= _MAX_ROUTES:
            self._routes[route] = self._routes.get(route, 0) + sign

    def _extend_run(
        self, sequence: tuple[int, ...], sends: bool, call: str, position: int, count: int
    ) -> None:
        if self.kind is not Kind.SUBGROUP:
            return
        last = self._runs.pop((sequence, sends), None)
        start = last.start if last and last.call == call else position
        self._runs[sequence, sends] = Run(sequence, call, start, position + count)
        if len(self._runs) > _MAX_ROUTES:
            del self._runs[next(iter(self._runs))]


def _digest(*values: Hashable) -> int:
    """Python's own hash differs between processes, and for numbers is nearly linear."""
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=8).digest(), "big")
