"""Watches groups and their children with kopf. No other module imports kopf.

Only kopf's event handlers are used. Its other handlers write annotations and finalizers onto the
objects that they watch.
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
from kubecollective_operator.controller.workqueue import GroupKey
from kubecollective_operator.kube import api_server
from kubecollective_operator.kube.credentials import ApiCredentials
from kubecollective_operator.model import names
from kubecollective_operator.model.settings import Settings

_log = logging.getLogger(__name__)

#: Takes the group's key, the object, and the event type, which is None for the initial list.
EventHandler = Callable[[GroupKey, api_server.Json, str | None], None]

_PODS = ("", "v1", "pods")
#: These are watched to make them again if they are deleted. A RayCluster's deletion shows in its
#: pods.
_OTHER_CHILDREN = (
    ("networking.k8s.io", "v1", "networkpolicies"),
    ("policy", "v1", "poddisruptionbudgets"),
)
_WATCHED = (PLURAL, *(plural for _, _, plural in (_PODS, *_OTHER_CHILDREN)))


class _NoDiffs(kopf.DiffBaseStorage):
    """Turns off kopf's diffs, which copy each object three times and which no handler uses."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None


def _watch_children(
    registry: kopf.OperatorRegistry, resource: tuple[str, str, str], changed: EventHandler
) -> None:
    @kopf.on.event(*resource, id=resource[2], labels={GROUP_LABEL: kopf.PRESENT}, registry=registry)
    async def on_child(event: kopf.RawEvent, **_: Any) -> None:
        metadata = event["object"]["metadata"]
        key = GroupKey(metadata["namespace"], metadata["labels"][GROUP_LABEL])
        changed(key, dict(event["object"]), event["type"])


class Watches:
    """The watches on groups and their children, and whether they are up to date.

    The API server ends each watch after `watch_seconds`, and kopf opens it again. So a watch whose
    connection has silently died times out soon after that, and one that was read to its end has
    missed no event until then. The probes need to know this, and kopf cannot tell.
    """

    def __init__(self, credentials: ApiCredentials, settings: Settings) -> None:
        self._credentials, self._settings = credentials, settings
        self._complete_at: dict[str, float] = {}
        self.started = False

    def stale(self) -> list[str]:
        """Return the resources whose watch has not completed recently, and may be missing
        events."""
        recently = time.monotonic() - 3 * self._settings.watch_seconds
        return [name for name in _WATCHED if self._complete_at.get(name, recently) <= recently]

    async def run(
        self, group_changed: EventHandler, pod_changed: EventHandler, child_changed: EventHandler
    ) -> None:
        """Watch until the process is told to stop. kopf installs its own signal handlers."""
        await self._wait_for_crd()
        self.started = True
        registry = kopf.OperatorRegistry()

        @kopf.on.login(registry=registry)
        async def on_login(**_: Any) -> kopf.AiohttpSession:
            session = self._credentials.session(self._record_completion)
            return kopf.AiohttpSession(server=self._credentials.server, aiohttp_session=session)

        @kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)
        async def on_group(event: kopf.RawEvent, **_: Any) -> None:
            metadata = event["object"]["metadata"]
            key = GroupKey(metadata["namespace"], metadata["name"])
            group_changed(key, dict(event["object"]), event["type"])

        _watch_children(registry, _PODS, pod_changed)
        for resource in _OTHER_CHILDREN:
            _watch_children(registry, resource, child_changed)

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
        for resource in (_PODS, *_OTHER_CHILDREN):
            settings.watching.label_selectors[resource] = names.UID_LABEL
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
        """Wait until the CRD is served. kopf discovers resources once, and misses a later one."""
        api = api_server.ApiServer(self._credentials)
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

    async def _record_completion(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        response, resource = await send(request), request.url.name
        if response.status == 200 and resource in _WATCHED:
            response.content.on_eof(lambda: self._complete_at.update({resource: time.monotonic()}))
        return response
