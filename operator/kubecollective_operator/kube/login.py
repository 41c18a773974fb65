"""HTTP sessions with the API server, for our own requests and for kopf's watches alike.

The Kubernetes client finds the credentials. Its typed models and its request layer are left out:
they cost more than all the planning.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import aiohttp
from kubernetes.aio import client, config

from kubecollective_operator.telemetry import metrics

#: Idle connections are not kept for long: each that has silently died costs a whole time-out.
_IDLE_SECONDS = 3


@dataclass(frozen=True)
class Login:
    _configuration: Any

    @classmethod
    async def find(cls) -> Login:
        """The pod's service account, or else the kubeconfig."""
        configuration = client.Configuration()
        try:
            config.load_incluster_config(configuration)
        except config.ConfigException:
            await config.load_kube_config(client_configuration=configuration)
        return cls(configuration)

    @property
    def server(self) -> str:
        return str(self._configuration.host)

    def session(self, *middlewares: aiohttp.ClientMiddlewareType) -> aiohttp.ClientSession:
        """A session with a pool of connections of its own."""
        trust = client.rest.RESTClientObject(self._configuration).ssl_context
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=trust, keepalive_timeout=_IDLE_SECONDS),
            headers={"User-Agent": "kubecollective"},
            middlewares=(self._send, *middlewares),
        )

    async def _send(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        # Asked for each time, because a service account's token is rotated.
        if token := (await self._configuration.auth_settings()).get("BearerToken"):
            request.headers["Authorization"] = token["value"]
        code = "none"
        try:
            response = await send(request)
            code = str(response.status)
            return response
        finally:
            metrics.API_REQUESTS.labels(request.method, code).inc()
