"""The handle of a group of actors. It has the client's calls, and sends them through Ray."""

from __future__ import annotations

import dataclasses
import threading
import uuid
from collections.abc import Iterable
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayActorError

from kubecollective.client.call_queue import CallQueue, PendingCall
from kubecollective.client.calling import AllRanks
from kubecollective.client.output import print_line
from kubecollective.errors import CallRefused
from kubecollective_worker.contracts.builtin_calls import BuiltinCall
from kubecollective_worker.contracts.calls import PYTHON, Call, CallResult, ResultKind
from kubecollective_worker.plain_ray.messages import GroupRecord

_OUTPUT_SECONDS = 0.1


class ActorGroup(AllRanks):
    """A group of the user's actors. Any thread may use it, and tasks and actors can be given it."""

    def __init__(self, registry: Any, record: GroupRecord) -> None:
        queue = CallQueue(_RegistryTransport(registry, record), None, print_line)
        super().__init__(lambda: queue)
        self._registry, self._record = registry, record

    @property
    def name(self) -> str:
        return self._record.name

    @property
    def backend(self) -> str:
        return self._record.backend

    @property
    def actors(self) -> list[Any]:
        """In rank order."""
        return list(self._record.actors)

    def get_rank(self, actor: Any) -> int:
        """The actor's rank, or -1 if it is not in this group."""
        return self._record.actors.index(actor) if actor in self._record.actors else -1

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActorGroup) and other._record.uid == self._record.uid

    def __hash__(self) -> int:
        return hash(self._record.uid)

    def __reduce__(self) -> Any:
        return ActorGroup, (self._registry, self._record)

    def __repr__(self) -> str:
        return f"<ActorGroup {self.name}: {len(self._record.actors)} ranks on {self.backend}>"


def refuse_to_wait_for_self(actors: Iterable[Any]) -> None:
    """Raise if a serial actor would wait for its own group, which needs the waiting thread."""
    if threading.current_thread() is threading.main_thread():
        context = ray.get_runtime_context()
        in_actor = context.worker.mode == ray.WORKER_MODE and context.get_actor_id()
        if in_actor and context.current_actor in actors:
            raise CallRefused(
                "an actor cannot wait for a group that it is in. Do this from outside the group"
            )


class _RegistryTransport:
    """Implements `client.call_queue.Transport`."""

    #: Ray connects only processes with the same version.
    python = PYTHON

    def __init__(self, registry: Any, record: GroupRecord) -> None:
        self._registry, self._record = registry, record

    def exchange(self, call: Call, pending: PendingCall) -> CallResult:
        refuse_to_wait_for_self(self._record.actors)
        if call.builtin == BuiltinCall.DEBUG:
            raise CallRefused(
                "debug() needs a CollectiveGroup. In your own actors, call breakpoint() and "
                "attach with Ray's debugger"
            )
        key, name = uuid.uuid4().hex, self._record.name
        call = dataclasses.replace(call, timeout=pending.seconds_left())
        answer = self._registry.call.remote(self._record.uid, key, call)
        try:
            while not pending.cancelled:
                try:
                    result, output = ray.get(answer, timeout=_OUTPUT_SECONDS)
                except GetTimeoutError:
                    _forward_output(ray.get(self._registry.output.remote(key)), pending)
                    continue
                _forward_output(output, pending)
                return result or CallResult(
                    ResultKind.UNAVAILABLE, f"group {name} has been destroyed"
                )
        except RayActorError:
            return CallResult(
                ResultKind.UNAVAILABLE,
                f"group {name} is gone, because its registry actor has ended",
            )
        except BaseException:
            ray.cancel(answer, recursive=False)
            raise
        ray.cancel(answer, recursive=False)
        return CallResult(ResultKind.UNAVAILABLE, "the call was cancelled")

    def close(self) -> None:
        """Ray holds the connection."""


def _forward_output(output: Iterable[tuple[int, bytes]], pending: PendingCall) -> None:
    for rank, data in output:
        pending.lines.add(rank, data)
