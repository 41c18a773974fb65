"""The way into a pod: a Ray actor that puts what it is sent in the ranks' inboxes.

A rank cannot take actor calls itself: it may be a plain process, or an actor whose one thread is
inside the collective. So each leader owns a relay on its own node. It serves all of the leader's
groups, outlives them so that the next forms quickly, and dies with the leader.
"""

import logging
import secrets
import threading
import time
from collections.abc import Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from .admission import Ticket, enter
from .mail import Bytes, Envelope, Outbox, await_hang_up
from .roster import POLL_SECONDS

_NAMESPACE = "kubecollective"
_PING_SECONDS = 0.1
# Ray sends an argument under 100 KiB inside the call, and a larger one through two object stores.
# Many small arguments cost less than half the CPU time of one large one.
_ARGUMENT_BYTES = 100_000


def _keep_heap() -> None:
    """Stop glibc from returning each call's buffers to the kernel, only to fault them in again.

    It keeps twice the largest block that the process has freed, so free a large one, untouched.
    """
    bytes(30 << 20)


class Relay:
    def __init__(self) -> None:
        _keep_heap()
        self._groups: dict[str, tuple[Sequence[int], Outbox]] = {}

    def attach(self, ticket: Ticket, ranks: Sequence[int], timeout: float) -> None:
        premises, _ = enter(ticket, ranks, len(ranks), True, timeout)
        self._groups[ticket.address] = (ranks, Outbox(premises))

        def forget() -> None:
            await_hang_up(premises.doors[-1])  # the gateway has ended, or its process has
            del self._groups[ticket.address]

        threading.Thread(target=forget, daemon=True).start()

    def deliver(self, heading: tuple[Any, ...], *parts: bytes) -> None:
        if (group := self._groups.get(heading[0])) is None:
            return  # every rank here has left, and the sender is being told
        ranks, outbox = group
        envelope = Envelope(*heading[1:])
        to = envelope.destination
        for index in range(len(ranks) + 1) if to is None else [ranks.index(to)]:
            outbox.post(index, envelope, parts, lambda: None)

    def ping(self) -> set[str]:
        """The groups that are still served. Ray may not know yet that the leader is dead."""
        return set(self._groups)


class Line:
    """This process's connection to one relay, shared by its groups. Once `dead`, it stays so."""

    def __init__(self, name: str, actor: Any) -> None:
        self.name = name
        self.actor = actor
        self.dead = actor is None
        self._lock = threading.Lock()
        self._ping: Any = None
        self._pinged = 0.0
        self._answer: tuple[float, set[str]] = (0.0, set())  # and when it was asked for

    def send(self, address: str, envelope: Envelope, data: Bytes = b"") -> Any:
        """Start to deliver one chunk to the group at `address`. Give the result to `settled`."""
        if self.dead or not ray.is_initialized():  # a call would then start a new cluster
            self.dead = True
            return None
        starts = range(0, len(data), _ARGUMENT_BYTES)
        parts = [bytes(data[start : start + _ARGUMENT_BYTES]) for start in starts]
        return self.actor.deliver.remote((address, *envelope), *parts)

    def settled(self, call: Any, seconds: float = POLL_SECONDS) -> bool:
        """Whether a call has ended, well or badly."""
        try:
            if call is not None:
                ray.get(call, timeout=seconds)
        except ray.exceptions.GetTimeoutError:
            return False
        except ray.exceptions.RayError:
            self.dead = True
        return True

    def lost(self, address: str, since: float) -> bool:
        """Whether a group that was served at the time `since` is known to be gone."""
        asked, served = self._answer
        return self.dead or (asked > since and address not in served)

    def probe(self) -> None:
        """Keep `lost` up to date, without blocking. Call it often."""
        with self._lock:
            if self._ping is not None and self.settled(self._ping, 0):
                if not self.dead:
                    self._answer = (self._pinged, ray.get(self._ping))
                self._ping = None
            due = time.monotonic() > self._pinged + _PING_SECONDS
            if due and self._ping is None and not self.dead:
                self._pinged, self._ping = time.monotonic(), self.actor.ping.remote()


_lock = threading.Lock()
_own: dict[str, Line] = {}  # by Ray's id for this process, which changes if it connects anew
_lines: dict[tuple[str, str], Line] = {}


def own_line(timeout: float) -> Line:
    """The line to this process's relay, which is started if need be."""
    with _lock:
        if not ray.is_initialized():
            ray.init(address="auto", log_to_driver=False, logging_level=logging.ERROR)
        context = ray.get_runtime_context()
        line = _own.get(context.get_worker_id())
        if line is None or not _answers(line, timeout):
            _keep_heap()
            name = f"relay-{secrets.token_hex(8)}"
            here = NodeAffinitySchedulingStrategy(context.get_node_id(), soft=False)
            options = ray.remote(num_cpus=0, enable_task_events=False)(Relay).options(
                name=name, namespace=_NAMESPACE, scheduling_strategy=here
            )
            line = _own[context.get_worker_id()] = Line(name, options.remote())
            if not _answers(line, timeout):
                raise RuntimeError(
                    "cannot start a relay actor on its Ray node. "
                    "Check that Ray's workers there can import kubecollective_worker"
                )
        return line


def line_to(name: str) -> Line:
    with _lock:
        key = (ray.get_runtime_context().get_worker_id(), name)
        if key not in _lines or _lines[key].dead:
            for stale in [each for each, line in _lines.items() if line.dead]:
                del _lines[stale]
            try:
                actor = ray.get_actor(name, _NAMESPACE)
            except ValueError:
                actor = None
            _lines[key] = Line(name, actor)
        return _lines[key]


def _answers(line: Line, timeout: float) -> bool:
    return line.settled(line.actor.ping.remote(), timeout) and not line.dead
