"""The messages between callers, the registry and the user's actors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class GroupRecord:
    """The identity and the actors of one group. A name can be used again, but a `uid` cannot."""

    uid: str
    name: str
    backend: str
    #: Handles, in rank order.
    actors: tuple[Any, ...]


@dataclass(frozen=True)
class MemberSpec:
    """Tells an actor to become one rank of the group `uid`."""

    uid: str
    backend: str
    rank: int
    namespace: str
    #: The uids of the namespace's groups. The actor first leaves any group that is not among them.
    current: frozenset[str]


@dataclass(frozen=True)
class ActorPlacement:
    """Where an actor runs. It is the actor's reply to a `MemberSpec`."""

    node: str
    host: str
    gpu: int | None
    #: Whether this group could be torch's default one in that process.
    owns_default_group: bool


@dataclass(frozen=True)
class MemberMessage:
    """A call to a method of `Member`. `message_id` pairs it with a separately sent reply."""

    uid: str
    message_id: int
    method: str
    args: tuple[Any, ...]


class Deferred:
    """Says that a step's reply comes separately, so that an async actor stays free meanwhile."""
