"""What callers, the keeper and the actors tell each other."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Record:
    """One group. A name can be used again, but a `uid` cannot."""

    uid: str
    name: str
    backend: str
    #: Handles, in rank order.
    actors: tuple[Any, ...]


@dataclass(frozen=True)
class Invitation:
    uid: str
    backend: str
    rank: int
    namespace: str
    #: The namespace's groups. An actor first leaves any other that it has yet to hear the end of.
    current: frozenset[str]


@dataclass(frozen=True)
class Place:
    """An actor's answer to an invitation."""

    node: str
    host: str
    gpu: int | None
    #: Whether this group could be torch's default one in that process.
    default_is_free: bool


@dataclass(frozen=True)
class Message:
    """Names a method of `Member`. The ticket pairs it with an answer that is sent separately."""

    uid: str
    ticket: int
    method: str
    args: tuple[Any, ...]


class Deferred:
    """What an async actor returns for a step, so that it takes other calls while the step runs."""
