"""The few requests that the operator makes to the API server, in plain JSON."""

from __future__ import annotations

import json
from typing import Any

from kubernetes.aio import client, config

from kubecollective.api import API_VERSION, PLURAL

Json = dict[str, Any]

GROUPS = f"/apis/{API_VERSION}/namespaces/{{namespace}}/{PLURAL}"
RAY_CLUSTERS = "/apis/ray.io/v1/namespaces/{namespace}/rayclusters"
BUDGETS = "/apis/policy/v1/namespaces/{namespace}/poddisruptionbudgets"
PODS = "/api/v1/namespaces/{namespace}/pods"
SECRETS = "/api/v1/namespaces/{namespace}/secrets"
EVENTS = "/api/v1/namespaces/{namespace}/events"
NODES = "/api/v1/nodes"

NOT_FOUND, CONFLICT = 404, 409
_TIMEOUT_SECONDS = 30


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status}: {message}")
        self.status, self.message = status, message


class Kube:
    """The client's typed models are left out: building them costs more than all the planning."""

    def __init__(self, api: Any) -> None:
        self._api = api

    @classmethod
    async def connect(cls) -> Kube:
        configuration = client.Configuration()
        try:
            config.load_incluster_config(configuration)
        except config.ConfigException:
            await config.load_kube_config(client_configuration=configuration)
        return cls(client.ApiClient(configuration))

    async def close(self) -> None:
        await self._api.close()

    async def get(self, kind: str, namespace: str, name: str) -> Json | None:
        try:
            return await self._request("GET", kind, namespace, name)
        except ApiError as error:
            if error.status == NOT_FOUND:
                return None
            raise

    async def select(self, kind: str, namespace: str, selector: str) -> list[Json]:
        found = await self._request("GET", kind, namespace, query={"labelSelector": selector})
        return list(found["items"])

    async def create(self, kind: str, body: Json) -> None:
        """Create the object, unless it exists."""
        try:
            await self._request("POST", kind, body["metadata"]["namespace"], body=body)
        except ApiError as error:
            if error.status != CONFLICT:
                raise

    async def delete(
        self, kind: str, namespace: str, name: str, uid: str = "", at_once: bool = False
    ) -> None:
        """Delete the object, unless it is gone, or another one than `uid` has its name."""
        options: Json = {"propagationPolicy": "Background"}
        if uid:
            options["preconditions"] = {"uid": uid}
        if at_once:
            options["gracePeriodSeconds"] = 0
        try:
            await self._request("DELETE", kind, namespace, name, body=options)
        except ApiError as error:
            if error.status not in (NOT_FOUND, CONFLICT):
                raise

    async def replace_field(
        self, kind: str, namespace: str, name: str, version: str, path: str, value: object
    ) -> str:
        """Set one field, if the object is still at `version`. Return its new version."""
        patch = [
            {"op": "replace", "path": "/metadata/resourceVersion", "value": version},
            {"op": "add", "path": path, "value": value},
        ]
        target = f"{name}/status" if path == "/status" else name
        patched = await self._request("PATCH", kind, namespace, target, body=patch)
        return str(patched["metadata"]["resourceVersion"])

    async def _request(
        self,
        method: str,
        kind: str,
        namespace: str,
        name: str = "",
        body: object = None,
        query: Json | None = None,
    ) -> Json:
        content = "application/json-patch+json" if method == "PATCH" else "application/json"
        _, url, headers, _, _ = await self._api.param_serialize(
            method,
            f"{kind.format(namespace=namespace)}/{name}".rstrip("/"),
            query_params=list((query or {}).items()),
            header_params={"Accept": "application/json", "Content-Type": content},
            auth_settings=["BearerToken"],
        )
        response = await self._api.call_api(method, url, headers, body, None, _TIMEOUT_SECONDS)
        data = await response.read()
        if response.status < 300:
            return dict(json.loads(data))
        try:
            message = json.loads(data)["message"]
        except (ValueError, KeyError, TypeError):
            message = data.decode(errors="replace").strip()
        raise ApiError(response.status, message)
