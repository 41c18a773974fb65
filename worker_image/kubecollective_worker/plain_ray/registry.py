"""The actor that holds a Ray namespace's groups, and through which all their calls pass.

It is detached, so a group outlives the task that made it. It drops a group whose actors have all
died, and ends itself when it has had no group for a while, so a finished job leaves nothing.
"""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kubecollective_worker.contracts.calls import Call, CallResult, ResultKind
from kubecollective_worker.contracts.errors import RoleUnavailable
from kubecollective_worker.contracts.ranks import name_ranks
from kubecollective_worker.plain_ray.channel import ActorChannel, PendingReplies
from kubecollective_worker.plain_ray.group import ActorRanks
from kubecollective_worker.plain_ray.messages import GroupRecord, MemberMessage
from kubecollective_worker.sequencing.sequencer import Sequencer

#: Registries have a namespace of their own, and are named for the one that they serve.
NAMESPACE = "kubecollective"
_IDLE_SECONDS = 60
#: A waiting caller polls for output. One that has not for this long is taken to be dead.
_SILENT_SECONDS = 30
_CLEAN_UP_SECONDS = 1

Output = list[tuple[int, bytes]]


def find() -> Any | None:
    """The registry of the caller's namespace, if it has one."""
    try:
        return ray.get_actor(_actor_name(), NAMESPACE)
    except ValueError:
        return None


def find_or_start() -> Any:
    context = ray.get_runtime_context()
    options = ray.remote(Registry).options(
        name=_actor_name(),
        namespace=NAMESPACE,
        get_if_exists=True,
        lifetime="detached",
        num_cpus=0,
        max_concurrency=100_000,
        scheduling_strategy=NodeAffinitySchedulingStrategy(context.get_node_id(), soft=True),
    )
    return options.remote(context.namespace)


def _actor_name() -> str:
    """The name of the registry's actor.

    A registry can outlive an upgrade, so one with other messages must have another name.
    Release 0.1.0 named its own by the bare namespace.
    """
    return f"registry-2:{ray.get_runtime_context().namespace}"


@dataclass
class _Caller:
    """A caller that waits for its call. Implements the sequencer's listener."""

    last_poll: float = field(default_factory=time.monotonic)
    unread: Output = field(default_factory=list)
    answer: asyncio.Future[CallResult] | None = None

    def started(self, epoch: int) -> None:
        """Ignore the epoch: on plain Ray, a new epoch loses no state."""

    def printed(self, rank: int, data: bytes) -> None:
        self.unread.append((rank, data))


class Registry:
    """Errors are returned and not raised, so that callers get them without Ray's wrapping."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self._replies = PendingReplies()
        self._channels: dict[Any, ActorChannel] = {}
        #: By uid, from the start of `create` until the start of `destroy`.
        self._groups: dict[str, ActorRanks] = {}
        #: Those that have formed.
        self._sequencers: dict[str, Sequencer] = {}
        self._closing: dict[str, ActorRanks] = {}
        self._callers: dict[str, _Caller] = {}
        self._cleaner: asyncio.Task[None] | None = None

    # For callers

    async def create(self, record: GroupRecord, timeout: float) -> Exception | CallResult | None:
        self._cleaner = self._cleaner or asyncio.create_task(self._clean_up())
        if conflict := _conflict(record, [group.record for group in self._groups.values()]):
            return conflict
        for actor in set(record.actors) - self._channels.keys():
            self._channels[actor] = ActorChannel(actor, self._replies)
        channels = [self._channels[actor] for actor in record.actors]
        group = self._groups[record.uid] = ActorRanks(record, channels, self._replies)
        group.start(self._namespace, frozenset(self._groups))
        try:
            await asyncio.wait_for(group.formed(), timeout)
        except (asyncio.TimeoutError, RoleUnavailable) as cause:
            error = _not_formed(group, timeout if isinstance(cause, asyncio.TimeoutError) else None)
            await self._close(record.uid)
            return error
        except asyncio.CancelledError:
            await self._close(record.uid)
            raise
        if record.uid not in self._groups:
            return _not_formed(group, None)
        self._sequencers[record.uid] = Sequencer(group)
        return None

    async def records(self) -> list[GroupRecord]:
        return [self._groups[uid].record for uid in self._sequencers]

    async def destroy(self, name: str, uid: str | None) -> bool:
        """Destroy the group of this name, unless `uid` is another's. Says whether there was one."""
        for group in self._groups.values():
            if group.record.name == name and uid in (None, group.record.uid):
                await self._close(group.record.uid)
                return True
        return False

    async def call(self, uid: str, key: str, call: Call) -> tuple[CallResult | None, Output]:
        """Run a call, and return its result and unread output. No result means no such group.

        `key` names the call in `output`. `ray.cancel` withdraws it.
        """
        if uid not in self._sequencers:
            return None, []
        caller = self._callers[key] = _Caller()
        try:
            caller.answer = self._sequencers[uid].submit(call, caller)
            return await caller.answer, caller.unread
        finally:
            del self._callers[key]

    async def output(self, key: str) -> Output:
        caller = self._callers.get(key) or _Caller()
        unread, caller.unread, caller.last_poll = caller.unread, [], time.monotonic()
        return unread

    # For members

    async def control_messages(self, uid: str, rank: int) -> list[MemberMessage] | None:
        group = self._groups.get(uid) or self._closing.get(uid)
        return await group.control_messages(rank) if group else None

    async def reply(self, message_id: int, outcome: Any) -> None:
        self._replies.resolve(message_id, outcome)

    async def _close(self, uid: str) -> None:
        if group := self._groups.pop(uid, None):
            self._sequencers.pop(uid, None)
            self._closing[uid] = group
            try:
                await group.close()
            finally:
                del self._closing[uid]
                self._release_actors()

    def _release_actors(self) -> None:
        """Drop the handles of actors that are in no group: a handle keeps its actor alive."""
        wanted = {actor for group in self._groups.values() for actor in group.record.actors}
        self._channels = {
            a: channel for a, channel in self._channels.items() if a in wanted or channel.busy
        }

    async def _clean_up(self) -> None:
        """Withdraw dead callers' calls, drop dead groups, and exit when idle."""
        needed = time.monotonic()
        while self._groups or self._closing or time.monotonic() - needed < _IDLE_SECONDS:
            if self._groups:
                needed = time.monotonic()
            for caller in self._callers.values():
                silent = time.monotonic() - caller.last_poll > _SILENT_SECONDS
                if silent and caller.answer and not caller.answer.done():
                    why = f"the call was withdrawn: its caller was silent for {_SILENT_SECONDS} s"
                    caller.answer.set_result(CallResult(ResultKind.UNAVAILABLE, why))
            for uid in [uid for uid, group in self._groups.items() if group.all_gone()]:
                await self._close(uid)
            self._release_actors()
            await asyncio.sleep(_CLEAN_UP_SECONDS)
        ray.kill(ray.get_runtime_context().current_actor)
        time.sleep(_IDLE_SECONDS)  # noqa: ASYNC251  (it must take no group while the kill is due)


def _conflict(record: GroupRecord, others: list[GroupRecord]) -> Exception | None:
    for other in others:
        shared = [rank for rank, actor in enumerate(record.actors) if actor in other.actors]
        if shared and other.backend == record.backend:
            return RuntimeError(
                f"actors[{shared[0]}] is already in group {other.name} for backend "
                f"{other.backend}. An actor can be in one group per backend: destroy that one first"
            )
    if any(other.name == record.name for other in others):
        return ValueError(f"there is a group named {record.name} already: destroy it first")
    return None


def _not_formed(group: ActorRanks, timeout: float | None) -> Exception | CallResult:
    problem = f"group {group.record.name} did not form"
    if failure := group.failure:
        why = f"rank {failure.rank} failed ({failure.reason}: {failure.message})"
        return CallResult(ResultKind.RAISED, f"{problem}: {why}", failure.rank, failure.log_tail)
    if timeout is None:
        return CallResult(ResultKind.UNAVAILABLE, f"{problem}: it was destroyed meanwhile")
    return TimeoutError(
        f"{problem} in {timeout:g} s: {name_ranks(group.awaited)} had not answered. An actor may "
        "be waiting for resources, or busy in a method. If so, give a longer timeout"
    )
