"""Where a group's coordinator is. That changes whenever the head pod is replaced."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NoReturn, Protocol

from kubecollective.client.stream import Socket, dial
from kubecollective.errors import Error

if TYPE_CHECKING:
    from kubecollective.api import CollectiveGroup


@dataclass(frozen=True)
class Endpoint:
    #: Takes a timeout. Raises OSError if trying again may help.
    dial: Callable[[float], Socket]
    token: str = field(repr=False)
    #: Tells a group from an earlier one of the same name.
    uid: str = ""


@dataclass(frozen=True)
class Sighting:
    #: None while the group has no coordinator.
    endpoint: Endpoint | None
    #: What the group is waiting for. Empty if it is thought to be ready.
    waiting: str = ""


class Locator(Protocol):
    name: str
    namespace: str

    def look(self, despite_stall: bool = False) -> Sighting:
        """Raises `GroupUnavailable` if the group will not turn ready by itself.

        With `despite_stall`, a stalled group passes as long as it has a coordinator.
        """

    def delete(self, timeout: float | None) -> None:
        """Delete the group, and wait until it is gone unless `timeout` is None."""

    def read(self) -> CollectiveGroup:
        """The group's object, with its status."""

    def wait(self, condition: str, timeout: float) -> CollectiveGroup:
        """Wait until a condition is true. Raises as soon as the group has failed."""


@dataclass
class FixedLocator:
    """For a process in one of the group's own pods, which hold no Kubernetes credentials."""

    name: str
    namespace: str
    address: str
    token: str = field(repr=False)

    @classmethod
    def from_environment(cls) -> FixedLocator | None:
        names = ("KUBECOLLECTIVE_GROUP", "KUBECOLLECTIVE_NAMESPACE", "KUBECOLLECTIVE_COORDINATOR")
        values = [os.environ.get(name, "") for name in (*names, "RAY_AUTH_TOKEN")]
        return cls(*values) if all(values) else None

    def look(self, despite_stall: bool = False) -> Sighting:
        return Sighting(Endpoint(partial(dial, self.address), self.token))

    def delete(self, timeout: float | None) -> None:
        raise Error("a group cannot be deleted from its own pods: they hold no credentials")

    def read(self) -> NoReturn:
        raise Error("a group's status cannot be read from its own pods: they hold no credentials")

    def wait(self, condition: str, timeout: float) -> NoReturn:
        self.read()
