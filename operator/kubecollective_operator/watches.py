"""The operator's edge to kopf, which only watches: each event puts its group on the queue.

kopf's other kinds of handler write annotations and finalizers onto the objects that they watch.
"""

from __future__ import annotations

import asyncio
from typing import Any

import kopf

from kubecollective.api import GROUP, GROUP_LABEL, PLURAL, VERSION
from kubecollective_operator.manifests import names
from kubecollective_operator.observer import Observer
from kubecollective_operator.workqueue import Key, WorkQueue

#: A watch is opened again this often, so one that has silently died does not stay dead.
_WATCH_SECONDS = 120


async def watch(queue: WorkQueue, observer: Observer, namespace: str, ready: asyncio.Event) -> None:
    """Watch until the process is told to stop."""
    registry = kopf.OperatorRegistry()

    @kopf.on.login(registry=registry)
    async def login(**arguments: Any) -> kopf.ConnectionInfo | None:
        return kopf.login_with_service_account(**arguments) or await kopf.login_via_async_client(
            **arguments
        )

    @kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)
    async def group_changed(event: kopf.RawEvent, **_: Any) -> None:
        metadata = event["object"]["metadata"]
        queue.add(Key(metadata["namespace"], metadata["name"]))

    @kopf.on.event("", "v1", "pods", labels={GROUP_LABEL: kopf.PRESENT}, registry=registry)
    async def pod_changed(event: kopf.RawEvent, **_: Any) -> None:
        metadata = event["object"]["metadata"]
        key = Key(metadata["namespace"], metadata["labels"][GROUP_LABEL])
        observer.note_pod(key, dict(event["object"]))
        queue.add(key)

    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True
    settings.watching.label_selectors["", "v1", "pods"] = names.UID_LABEL
    settings.watching.server_timeout = _WATCH_SECONDS
    settings.watching.client_timeout = _WATCH_SECONDS + 15
    await kopf.operator(
        registry=registry,
        settings=settings,
        standalone=True,
        clusterwide=not namespace,
        namespaces=[namespace] if namespace else [],
        ready_flag=ready,
    )
