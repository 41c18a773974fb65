"""Finds a group's coordinator, whose address changes whenever the head pod is replaced."""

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
    """How to connect and authenticate to a coordinator."""

    #: Opens a socket, given a timeout. Raises OSError if a retry may help.
    dial: Callable[[float], Socket]
    token: str = field(repr=False)
    #: Distinguishes the group from an earlier one of the same name.
    uid: str = ""


@dataclass(frozen=True)
class Location:
    """The result of `Locator.locate`: the coordinator's endpoint, and whether the group is
    ready."""

    #: None while the group has no coordinator.
    endpoint: Endpoint | None
    #: Why the group is not ready. Empty if it is ready, as far as the locator knows.
    waiting_for: str = ""


class Locator(Protocol):
    """Finds a group's coordinator, and reads or deletes the group's object."""

    name: str
    namespace: str

    def locate(self, allow_stalled: bool = False, allow_finished: bool = False) -> Location:
        """Find the coordinator. Raises `GroupUnavailable` if waiting will not make the group ready.

        With `allow_stalled`, a stalled group does not raise as long as it has a coordinator.
        With `allow_finished`, neither does one that has succeeded or failed.
        """

    def delete(self, timeout: float | None) -> None:
        """Delete the group, and wait until it is gone unless `timeout` is None."""

    def read(self) -> CollectiveGroup:
        """Read the CollectiveGroup, with its status."""

    def wait(self, condition: str, timeout: float) -> CollectiveGroup:
        """Wait until a condition is true. Raises as soon as the group has failed."""


@dataclass
class FixedLocator:
    """The locator inside a group's own pods, which have no Kubernetes credentials.

    The coordinator's address and the token come from the pod's environment.
    """

    name: str
    namespace: str
    address: str
    token: str = field(repr=False)

    @classmethod
    def from_environment(cls) -> FixedLocator | None:
        names = ("KUBECOLLECTIVE_GROUP", "KUBECOLLECTIVE_NAMESPACE", "KUBECOLLECTIVE_COORDINATOR")
        values = [os.environ.get(name, "") for name in (*names, "RAY_AUTH_TOKEN")]
        return cls(*values) if all(values) else None

    def locate(self, allow_stalled: bool = False, allow_finished: bool = False) -> Location:
        return Location(Endpoint(partial(dial, self.address), self.token))

    def delete(self, timeout: float | None) -> None:
        raise Error("a group cannot be deleted from its own pods: they hold no credentials")

    def read(self) -> NoReturn:
        raise Error("a group's status cannot be read from its own pods: they hold no credentials")

    def wait(self, condition: str, timeout: float) -> NoReturn:
        self.read()
