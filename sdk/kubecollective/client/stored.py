"""A group whose object can be read: in the API server, or in the folder of a local group."""

from __future__ import annotations

import abc
import time
from collections.abc import Callable, Iterator
from typing import Any

from kubecollective.api import WAKE_ANNOTATION, CollectiveGroup, CoordinatorStatus
from kubecollective.client import readiness
from kubecollective.client.locator import Sighting
from kubecollective.errors import Error, GroupUnavailable


class StoredGroup(abc.ABC):
    """Implements `locator.Locator` from the group's status."""

    name: str
    namespace: str

    @abc.abstractmethod
    def document(self) -> Any:
        """The object as it is stored. Raises `GroupUnavailable` if it is gone."""

    @abc.abstractmethod
    def delete(self, timeout: float | None) -> None:
        """Delete the group, and wait until it is gone unless `timeout` is None."""

    @abc.abstractmethod
    def _annotate_wake(self, since: str) -> None:
        """Set the annotation that brings back a group which was suspended at this time."""

    @abc.abstractmethod
    def _sighting(self, coordinator: CoordinatorStatus, uid: str, waiting: str) -> Sighting:
        """How to reach the coordinator that the status names."""

    def read(self) -> CollectiveGroup:
        return CollectiveGroup.model_validate(self.document())

    def wait(
        self,
        condition: str,
        timeout: float,
        on_look: Callable[[CollectiveGroup], None] = lambda group: None,
    ) -> CollectiveGroup:
        """Wait until a condition is true. Raises as soon as the group has failed."""
        for _ in ticks(timeout):
            group = self.read()
            if condition == "Succeeded" and not group.spec.is_job:
                raise Error(
                    f"group {self.name} has no command, so it never succeeds: wait for Ready"
                )
            on_look(group)
            if why := readiness.hopeless(group):
                raise GroupUnavailable(why)
            if readiness.holds(group, condition):
                return group
        raise TimeoutError(
            f"group {self.name} is not {condition} after {timeout:g} s: {readiness.progress(group)}"
        )

    def look(self, despite_stall: bool = False) -> Sighting:
        group = self.read()
        coordinator = group.status.coordinator
        reachable = coordinator and coordinator.address and not readiness.is_over(group)
        if (why := readiness.hopeless(group)) and not (despite_stall and reachable):
            raise GroupUnavailable(why)
        if readiness.holds(group, "Succeeded"):
            raise GroupUnavailable(f"group {self.name} is a job that has finished")
        if group.spec.suspend:
            raise GroupUnavailable(f"group {self.name} is suspended: set spec.suspend to false")
        self._wake(group)
        waiting = "" if readiness.holds(group, "Ready") else readiness.progress(group)
        if not (coordinator and coordinator.address):
            return Sighting(None, waiting or "the group has no coordinator")
        return self._sighting(coordinator, group.metadata.uid, waiting)

    def _wake(self, group: CollectiveGroup) -> None:
        """Bring back a group that was suspended because it was idle."""
        suspended = group.status.condition("Suspended")
        since = suspended.last_transition_time if suspended else None
        if since and group.metadata.annotations.get(WAKE_ANNOTATION) != since:
            self._annotate_wake(since)


def ticks(timeout: float) -> Iterator[None]:
    """Yield now, and then ever less often until the time is up."""
    start = time.monotonic()
    yield
    while (elapsed := time.monotonic() - start) < timeout:
        time.sleep(min(0.1 + elapsed / 100, 1, timeout - elapsed))
        yield
