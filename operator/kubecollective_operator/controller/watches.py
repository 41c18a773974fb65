"""The operator's edge to kopf, which only watches.

kopf's other kinds of handler write annotations and finalizers onto the objects that they watch.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from typing import Any

import aiohttp
import kopf

from kubecollective.api import API_VERSION, GROUP, GROUP_LABEL, PLURAL, VERSION
from kubecollective_operator.controller.tasks import until_one_ends
from kubecollective_operator.controller.workqueue import Key
from kubecollective_operator.kube import api_server
from kubecollective_operator.kube.login import Login
from kubecollective_operator.model import names
from kubecollective_operator.model.settings import Settings

_log = logging.getLogger(__name__)

#: Is given the group, the object, and the kind of event: None if it comes from a listing.
Listener = Callable[[Key, api_server.Json, str | None], None]

_WATCHED = (PLURAL, "pods")


class _NoDiffs(kopf.DiffBaseStorage):
    """kopf would copy each object three times, for diffs that no handler of ours asks for."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None


class Watches:
    """The API server ends each watch after `watch_seconds`, and it is opened again.

    So a watch that has silently died is given up soon after that. And one that was read to its end
    has missed nothing until then, which is what the probes ask for: kopf itself cannot tell.
    """

    def __init__(self, login: Login, settings: Settings) -> None:
        self._login, self._settings = login, settings
        self._complete_at: dict[str, float] = {}
        self.started = False

    def behind(self) -> list[str]:
        """The resources whose news may not be reaching us."""
        recently = time.monotonic() - 3 * self._settings.watch_seconds
        return [name for name in _WATCHED if self._complete_at.get(name, recently) <= recently]

    async def run(self, group_changed: Listener, pod_changed: Listener) -> None:
        """Watch until the process is told to stop. kopf takes over the signals."""
        await self._wait_for_crd()
        self.started = True
        registry = kopf.OperatorRegistry()

        @kopf.on.login(registry=registry)
        async def login(**_: Any) -> kopf.AiohttpSession:
            session = self._login.session(self._note_completion)
            return kopf.AiohttpSession(server=self._login.server, aiohttp_session=session)

        @kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)
        async def on_group(event: kopf.RawEvent, **_: Any) -> None:
            metadata = event["object"]["metadata"]
            key = Key(metadata["namespace"], metadata["name"])
            group_changed(key, dict(event["object"]), event["type"])

        @kopf.on.event("", "v1", "pods", labels={GROUP_LABEL: kopf.PRESENT}, registry=registry)
        async def on_pod(event: kopf.RawEvent, **_: Any) -> None:
            metadata = event["object"]["metadata"]
            key = Key(metadata["namespace"], metadata["labels"][GROUP_LABEL])
            pod_changed(key, dict(event["object"]), event["type"])

        namespace = self._settings.watch_namespace
        # `kopf.operator` would, on stopping, wait for our tasks too, and then cancel them.
        tasks = await kopf.spawn_tasks(
            registry=registry,
            settings=self._kopf_settings(),
            standalone=True,
            clusterwide=not namespace,
            namespaces=[namespace] if namespace else [],
        )
        await until_one_ends(tasks)

    def _kopf_settings(self) -> kopf.OperatorSettings:
        seconds = self._settings.watch_seconds
        settings = kopf.OperatorSettings()
        settings.posting.enabled = False
        settings.scanning.disabled = True
        settings.persistence.diffbase_storage = _NoDiffs()
        settings.process.ultimate_exiting_timeout = None
        settings.watching.label_selectors["", "v1", "pods"] = names.UID_LABEL
        settings.watching.server_timeout = seconds
        settings.watching.client_timeout = seconds + max(2, seconds / 6)
        settings.watching.chunk_size = 200
        settings.networking.request_timeout = 2 * seconds
        # By default kopf gives up after a minute of errors.
        settings.networking.error_backoffs = itertools.repeat(2)
        # By default a task for each object keeps that object in memory for 5 s.
        settings.queueing.idle_timeout = 0.05
        return settings

    async def _wait_for_crd(self) -> None:
        """kopf looks once for the resources, and never watches one that comes later."""
        api = api_server.ApiServer(self._login)
        try:
            for attempt in itertools.count():
                try:
                    served = await api.get(api_server.DISCOVERY, "", API_VERSION) or {
                        "resources": []
                    }
                    if any(resource["name"] == PLURAL for resource in served["resources"]):
                        return
                    why = "it is not installed"
                except (api_server.ApiStatusError, api_server.ApiUnavailable) as error:
                    why = str(error)
                if attempt % 60 == 0:
                    _log.warning("Waiting for the CRD %s.%s: %s", PLURAL, GROUP, why)
                await asyncio.sleep(1)
        finally:
            await api.close()

    async def _note_completion(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        response, resource = await send(request), request.url.name
        if response.status == 200 and resource in _WATCHED:
            response.content.on_eof(lambda: self._complete_at.update({resource: time.monotonic()}))
        return response
