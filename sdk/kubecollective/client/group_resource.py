"""The base class for access to a CollectiveGroup, in the API server or in a local folder."""

from __future__ import annotations

import abc
import time
from collections.abc import Callable, Iterator
from typing import Any

from kubecollective.api import WAKE_ANNOTATION, CollectiveGroup, CoordinatorStatus
from kubecollective.client import readiness
from kubecollective.client.locator import Location
from kubecollective.errors import Error, GroupUnavailable


class GroupResource(abc.ABC):
    """Implements `locator.Locator` from the group's status."""

    name: str
    namespace: str

    @abc.abstractmethod
    def document(self) -> Any:
        """Return the stored object as JSON. Raises `GroupUnavailable` if it is gone."""

    @abc.abstractmethod
    def delete(self, timeout: float | None) -> None:
        """Delete the group, and wait until it is gone unless `timeout` is None."""

    @abc.abstractmethod
    def _annotate_wake(self, since: str) -> None:
        """Set the annotation that resumes an idle group, which was suspended at the time
        `since`."""

    @abc.abstractmethod
    def _location(self, coordinator: CoordinatorStatus, uid: str, waiting_for: str) -> Location:
        """Return how to reach the coordinator that the status names."""

    def read(self) -> CollectiveGroup:
        return CollectiveGroup.model_validate(self.document())

    def wait(
        self,
        condition: str,
        timeout: float,
        on_poll: Callable[[CollectiveGroup], None] = lambda group: None,
    ) -> CollectiveGroup:
        """Poll until a condition is true. Raises as soon as the group has failed or is stalled.

        `on_poll` is called with the group each time that it is read.
        """
        for _ in poll_ticks(timeout):
            group = self.read()
            if condition == "Succeeded" and not group.spec.is_job:
                raise Error(
                    f"group {self.name} has no command, so it never succeeds: wait for Ready"
                )
            on_poll(group)
            if why := readiness.blocked_reason(group):
                raise GroupUnavailable(why)
            if readiness.is_true(group, condition):
                return group
        raise TimeoutError(
            f"group {self.name} is not {condition} after {timeout:g} s: "
            f"{readiness.describe_progress(group)}"
        )

    def locate(self, allow_stalled: bool = False, allow_finished: bool = False) -> Location:
        group = self.read()
        coordinator = group.status.coordinator
        if coordinator and not coordinator.address:  # Only the epoch limit of a former one.
            coordinator = None
        if allow_finished and readiness.has_finished(group):
            if coordinator and group.spec.release_after_finished_seconds:
                return self._location(coordinator, group.metadata.uid, "it has finished")
            raise GroupUnavailable(
                f"group {self.name} is {group.status.phase}, and its pods are released. "
                "To keep a job's pods for a while, set spec.releaseAfterFinishedSeconds"
            )
        reachable = coordinator and not readiness.is_failed_or_deleting(group)
        if (why := readiness.blocked_reason(group)) and not (allow_stalled and reachable):
            raise GroupUnavailable(why)
        if readiness.is_true(group, "Succeeded"):
            raise GroupUnavailable(f"group {self.name} is a job that has finished")
        if group.spec.suspend:
            raise GroupUnavailable(f"group {self.name} is suspended: set spec.suspend to false")
        self._wake(group)
        waiting_for = (
            "" if readiness.is_true(group, "Ready") else readiness.describe_progress(group)
        )
        if coordinator is None:
            return Location(None, waiting_for or "the group has no coordinator")
        return self._location(coordinator, group.metadata.uid, waiting_for)

    def _wake(self, group: CollectiveGroup) -> None:
        """Resume a group that was suspended because it was idle."""
        suspended = group.status.condition("Suspended")
        since = suspended.last_transition_time if suspended else None
        if since and group.metadata.annotations.get(WAKE_ANNOTATION) != since:
            self._annotate_wake(since)


def poll_ticks(timeout: float) -> Iterator[None]:
    """Yield at once, and then at growing intervals until `timeout` has passed."""
    start = time.monotonic()
    yield
    while (elapsed := time.monotonic() - start) < timeout:
        time.sleep(min(0.1 + elapsed / 100, 1, timeout - elapsed))
        yield
