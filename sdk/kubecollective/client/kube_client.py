"""A small client of the Kubernetes API server, configured as kubectl is.

Requests use plain paths and responses stay JSON, because the Kubernetes library's generated classes
take longer to import than a warm run takes.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import urllib3
import yaml
from kubernetes import config
from kubernetes.client import ApiClient, ApiException, Configuration

from kubecollective.errors import GroupUnavailable

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_TIMEOUT_SECONDS = 20


class ApiError(GroupUnavailable):
    """A request to the API server failed. `status` is the HTTP status, or 0 without a response."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class KubeClient:
    """Makes requests in one namespace, with a kubeconfig or the pod's service account."""

    def __init__(
        self,
        namespace: str | None = None,
        context: str | None = None,
        kubeconfig: str | os.PathLike[str] | None = None,
    ) -> None:
        self.configuration = Configuration()
        files = os.fspath(kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config")
        found = any(Path(file).expanduser().exists() for file in files.split(os.pathsep) if file)
        #: Whether this process runs in a pod of that cluster, and so can reach pod IPs.
        self.in_cluster = "KUBERNETES_SERVICE_HOST" in os.environ and not (
            found or kubeconfig or context
        )
        try:
            default = self._load_pod() if self.in_cluster else self._load_kubeconfig(files, context)
        except (config.ConfigException, OSError, yaml.YAMLError) as error:
            source = "this pod's service account" if self.in_cluster else f"the kubeconfig {files}"
            raise GroupUnavailable(f"cannot use {source}: {error}") from None
        self.namespace = namespace or default
        self.configuration.retries = 1
        self._client = ApiClient(self.configuration)

    def _load_pod(self) -> str:
        config.load_incluster_config(self.configuration)
        return _POD_NAMESPACE.read_text().strip()

    def _load_kubeconfig(self, files: str, context: str | None) -> str:
        config.load_kube_config(files, context, self.configuration, persist_config=False)
        merged = config.kube_config.KubeConfigMerger(files).config
        chosen = merged["contexts"].get_with_name(context or merged["current-context"])
        return str(chosen["context"].safe_get("namespace") or "default")

    def path(self, *parts: str, api: str = "api/v1") -> str:
        """Return the URL path of an object or a collection in this namespace."""
        names = (quote(part, safe="") for part in (self.namespace, *parts))
        return f"/{api}/namespaces/{'/'.join(names)}"

    def request(
        self, method: str, path: str, query: Mapping[str, Any] | None = None, body: Any = None
    ) -> Any:
        response = self._send(method, path, query, body, _TIMEOUT_SECONDS)
        try:
            return json.loads(response.data)
        except urllib3.exceptions.HTTPError as error:
            raise ApiError(f"the answer of the Kubernetes API server broke off: {error}") from None

    def stream_lines(self, path: str, query: Mapping[str, Any]) -> Iterator[bytes]:
        """Yield the lines of a response that may never end, such as a followed log."""
        response = self._send("GET", path, query, None, None)
        try:
            yield from response
        except urllib3.exceptions.HTTPError as error:
            raise ApiError(f"the answer of the Kubernetes API server broke off: {error}") from None
        finally:
            response.close()

    def url_and_headers(
        self, path: str, query: Mapping[str, Any] | None
    ) -> tuple[str, dict[str, str]]:
        """Return the URL of a request, and headers with fresh credentials."""
        _, url, headers, _, _ = self._client.param_serialize(
            "GET", path, query_params=list((query or {}).items()), auth_settings=["BearerToken"]
        )
        return url, headers

    def _send(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any] | None,
        body: Any,
        read_timeout: float | None,
    ) -> Any:
        url, headers = self.url_and_headers(path, query)
        headers["Content-Type"] = f"application/{'merge-patch+' if method == 'PATCH' else ''}json"
        try:
            response = self._client.call_api(
                method, url, headers, body, _request_timeout=(_TIMEOUT_SECONDS, read_timeout)
            ).response
        except (ApiException, urllib3.exceptions.HTTPError) as error:
            reason = getattr(error, "reason", error)
            raise ApiError(
                f"cannot reach the Kubernetes API server at {self.configuration.host}: {reason}"
            ) from None
        if response.status >= 300:
            raise ApiError(error_message(response.status, response.data), response.status)
        return response


def error_message(status: int, body: bytes) -> str:
    """Return the message in an error response of the API server."""
    try:
        return str(json.loads(body)["message"])
    except (KeyError, TypeError, ValueError):
        return f"the Kubernetes API server answered {status}: {body[:200].decode(errors='replace')}"
