"""One CollectiveGroup in the API server: reading it, making it, and finding its coordinator."""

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
from kubecollective.client.cluster import ApiError, Cluster
from kubecollective.client.locator import Endpoint, Sighting
from kubecollective.client.portforward import PortForward
from kubecollective.client.stored import StoredGroup, ticks
from kubecollective.client.stream import Socket, dial
from kubecollective.errors import Error

_API = f"apis/{API_VERSION}"


class Resource(StoredGroup):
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
            for _ in ticks(timeout):
                if self.read().metadata.uid != deleted["metadata"].get("uid"):
                    return
        except ApiError as error:
            if error.status == 404:
                return
            raise
        raise TimeoutError(f"group {self.name} is still being deleted after {timeout:g} s")

    def _sighting(self, coordinator: CoordinatorStatus, uid: str, waiting: str) -> Sighting:
        try:
            secret = self.cluster.request("GET", self.cluster.path("secrets", coordinator.secret))
        except ApiError as error:
            if error.status != 404:
                raise
            # Status lags behind a cluster that is being replaced.
            return Sighting(None, waiting or f"its Secret {coordinator.secret} is missing")
        token = base64.b64decode(secret["data"]["token"]).decode()
        return Sighting(Endpoint(partial(self._dial, coordinator), token, uid), waiting)

    def _annotate_wake(self, since: str) -> None:
        patch = {"metadata": {"annotations": {WAKE_ANNOTATION: since}}}
        self.cluster.request("PATCH", self._path, {"fieldManager": "kubecollective"}, patch)

    def _dial(self, coordinator: CoordinatorStatus, timeout: float) -> Socket:
        if self.cluster.inside:
            return dial(coordinator.address, timeout)
        port = int(coordinator.address.rpartition(":")[2])
        return PortForward(self.cluster, coordinator.pod, port, timeout)
