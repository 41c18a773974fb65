"""One CollectiveGroup in the API server: reading it, making it, and finding its coordinator."""

from __future__ import annotations

import base64
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from kubecollective.api import (
    API_VERSION,
    PLURAL,
    WAKE_ANNOTATION,
    CollectiveGroup,
    CoordinatorStatus,
    GroupSpec,
    InvalidSpec,
    Metadata,
)
from kubecollective.client import readiness
from kubecollective.client.cluster import ApiError, Cluster
from kubecollective.client.locator import Endpoint, Sighting
from kubecollective.client.portforward import PortForward
from kubecollective.client.stream import Socket, dial
from kubecollective.errors import Error, GroupUnavailable

_API = f"apis/{API_VERSION}"


class Resource:
    def __init__(self, cluster: Cluster, name: str) -> None:
        if not name or name.strip(".") == "":
            raise ValueError(f"{name!r} is not the name of a group")
        self.cluster = cluster
        self.name = name
        self.namespace = cluster.namespace
        self._path = cluster.path(PLURAL, name, api=_API)

    def document(self) -> Any:
        """The object as the API server has it."""
        try:
            return self.cluster.request("GET", self._path)
        except ApiError as error:
            if error.status != 404:
                raise
            raise ApiError(
                f"there is no CollectiveGroup {self.name} in the namespace {self.namespace}", 404
            ) from None

    def read(self) -> CollectiveGroup:
        return CollectiveGroup.model_validate(self.document())

    def create(self, spec: GroupSpec) -> None:
        metadata = Metadata(name=self.name, namespace=self.namespace)
        manifest = CollectiveGroup(metadata=metadata, spec=spec).to_manifest()
        path = self.cluster.path(PLURAL, api=_API)
        try:
            self.cluster.request("POST", path, {"fieldValidation": "Strict"}, manifest)
        except ApiError as error:
            if error.status in (400, 422):
                raise InvalidSpec(str(error)) from None
            if error.status != 409:
                raise
            if self.read().spec != spec:
                raise Error(
                    f"group {self.name} exists with another spec: delete it, or choose another name"
                ) from None

    def delete(self, timeout: float | None) -> None:
        try:
            deleted = self.cluster.request("DELETE", self._path)
            if timeout is None:
                return
            for _ in _ticks(timeout):
                if self.read().metadata.uid != deleted["metadata"].get("uid"):
                    return
        except ApiError as error:
            if error.status == 404:
                return
            raise
        raise TimeoutError(f"group {self.name} is still being deleted after {timeout:g} s")

    def wait(
        self,
        condition: str,
        timeout: float,
        on_look: Callable[[CollectiveGroup], None] = lambda group: None,
    ) -> CollectiveGroup:
        """Wait until a condition is true. Raises as soon as the group has failed."""
        for _ in _ticks(timeout):
            group = self.read()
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
        try:
            secret = self.cluster.request("GET", self.cluster.path("secrets", coordinator.secret))
        except ApiError as error:
            if error.status != 404:
                raise
            # Status lags behind a cluster that is being replaced.
            return Sighting(None, waiting or f"its Secret {coordinator.secret} is missing")
        token = base64.b64decode(secret["data"]["token"]).decode()
        return Sighting(
            Endpoint(partial(self._dial, coordinator), token, group.metadata.uid), waiting
        )

    def _wake(self, group: CollectiveGroup) -> None:
        """Bring back a group that was suspended because it was idle."""
        suspended = group.status.condition("Suspended")
        since = suspended.last_transition_time if suspended else None
        if since and group.metadata.annotations.get(WAKE_ANNOTATION) != since:
            patch = {"metadata": {"annotations": {WAKE_ANNOTATION: since}}}
            self.cluster.request("PATCH", self._path, {"fieldManager": "kubecollective"}, patch)

    def _dial(self, coordinator: CoordinatorStatus, timeout: float) -> Socket:
        if self.cluster.inside:
            return dial(coordinator.address, timeout)
        port = int(coordinator.address.rpartition(":")[2])
        return PortForward(self.cluster, coordinator.pod, port, timeout)


def _ticks(timeout: float) -> Iterator[None]:
    """Yield now, and then ever less often until the time is up."""
    start = time.monotonic()
    yield
    while (elapsed := time.monotonic() - start) < timeout:
        time.sleep(min(0.1 + elapsed / 100, 1, timeout - elapsed))
        yield
