"""A CollectiveGroup in the API server: creates, reads and deletes it, and finds its coordinator."""

from __future__ import annotations

import base64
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
from kubecollective.client.group_resource import GroupResource, poll_ticks
from kubecollective.client.kube_client import ApiError, KubeClient
from kubecollective.client.locator import Endpoint, Location
from kubecollective.client.portforward import PortForward
from kubecollective.client.stream import Socket, dial
from kubecollective.errors import Error

_API = f"apis/{API_VERSION}"


class ClusterResource(GroupResource):
    def __init__(self, kube: KubeClient, name: str) -> None:
        if not name or name.strip(".") == "":
            raise ValueError(f"{name!r} is not the name of a group")
        self.kube = kube
        self.name = name
        self.namespace = kube.namespace
        self._path = kube.path(PLURAL, name, api=_API)

    def document(self) -> Any:
        """Return the object's JSON from the API server."""
        try:
            return self.kube.request("GET", self._path)
        except ApiError as error:
            if error.status != 404:
                raise
            raise ApiError(
                f"there is no CollectiveGroup {self.name} in the namespace {self.namespace}", 404
            ) from None

    def create(self, spec: GroupSpec) -> None:
        """Create the group. One that already exists with the same spec is no error."""
        metadata = Metadata(name=self.name, namespace=self.namespace)
        manifest = CollectiveGroup(metadata=metadata, spec=spec).to_manifest()
        path = self.kube.path(PLURAL, api=_API)
        try:
            self.kube.request("POST", path, {"fieldValidation": "Strict"}, manifest)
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
            deleted = self.kube.request("DELETE", self._path)
            if timeout is None:
                return
            for _ in poll_ticks(timeout):
                if self.read().metadata.uid != deleted["metadata"].get("uid"):
                    return
        except ApiError as error:
            if error.status == 404:
                return
            raise
        raise TimeoutError(f"group {self.name} is still being deleted after {timeout:g} s")

    def _location(self, coordinator: CoordinatorStatus, uid: str, waiting_for: str) -> Location:
        try:
            secret = self.kube.request("GET", self.kube.path("secrets", coordinator.secret))
        except ApiError as error:
            if error.status != 404:
                raise
            # The status lags behind while the RayCluster is being replaced.
            return Location(None, waiting_for or f"its Secret {coordinator.secret} is missing")
        token = base64.b64decode(secret["data"]["token"]).decode()
        return Location(Endpoint(partial(self._dial, coordinator), token, uid), waiting_for)

    def _annotate_wake(self, since: str) -> None:
        patch = {"metadata": {"annotations": {WAKE_ANNOTATION: since}}}
        self.kube.request("PATCH", self._path, {"fieldManager": "kubecollective"}, patch)

    def _dial(self, coordinator: CoordinatorStatus, timeout: float) -> Socket:
        if self.kube.in_cluster:
            return dial(coordinator.address, timeout)
        port = int(coordinator.address.rpartition(":")[2])
        return PortForward(self.kube, coordinator.pod, port, timeout)
