"""One replica of the operator. It always watches, and it acts for as long as it leads."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from kubecollective_operator.controller import health
from kubecollective_operator.controller.election import Election
from kubecollective_operator.controller.group_index import GroupIndex
from kubecollective_operator.controller.tasks import until_one_ends
from kubecollective_operator.controller.watches import Watches
from kubecollective_operator.controller.workqueue import Key, WorkQueue
from kubecollective_operator.kube.api_server import ApiServer, Json
from kubecollective_operator.kube.login import Login
from kubecollective_operator.model.settings import Settings
from kubecollective_operator.observe import tokens
from kubecollective_operator.observe.coordinators import Coordinators
from kubecollective_operator.observe.observer import Observer
from kubecollective_operator.reconciler import Reconciler
from kubecollective_operator.telemetry import metrics

_WORKERS = 16


@dataclass(frozen=True)
class _Term:
    """What a leader keeps. None of it outlives the term: another may have led meanwhile."""

    queue: WorkQueue
    observer: Observer


class Replica:
    def __init__(self, login: Login, settings: Settings) -> None:
        self._login, self._settings = login, settings
        # With connections of its own, a renewal never waits behind the groups' requests.
        self._lease_api = ApiServer(login, timeout=settings.lease_seconds / 3)
        self._election = Election(self._lease_api, settings)
        self._census = GroupIndex()
        self._term: _Term | None = None
        metrics.QUEUE_DEPTH.set_function(lambda: len(self._term.queue) if self._term else 0)

    async def run(self) -> None:
        watches = Watches(self._login, self._settings)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._lease_api.close)
            server = await health.serve(self._election, watches, self._census, self._settings)
            stack.push_async_callback(server.cleanup)
            watching = watches.run(self._group_changed, self._pod_changed)
            await until_one_ends([watching, self._election.run(self._lead)])

    async def _lead(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            queue, api = WorkQueue(), ApiServer(self._login, self._election.fence)
            stack.push_async_callback(api.close)
            coordinators = Coordinators(queue.add, self._election.fence)
            stack.push_async_callback(coordinators.close)
            key = await tokens.load_key(api, self._settings.namespace)
            observer = Observer(api, coordinators, key)
            reconciler = Reconciler(api, observer, coordinators, self._settings)

            async def reconcile(group: Key) -> float | None:
                again = await reconciler.reconcile(group)
                if again is None:  # The watch may have missed its deletion.
                    self._census.forget(group)
                return again

            for group in self._census.groups():
                queue.add(group, urgent=False)
            self._term = _Term(queue, observer)
            try:
                await queue.run(reconcile, _WORKERS)
            finally:
                self._term = None

    def _group_changed(self, key: Key, group: Json, event: str | None) -> None:
        if event == "DELETED":
            self._census.forget(key)
        else:
            self._census.note(key, group)
        if self._term:
            self._term.queue.add(key, urgent=event is not None)

    def _pod_changed(self, key: Key, pod: Json, event: str | None) -> None:
        if self._term:
            self._term.observer.note_pod(key, pod)
            self._term.queue.add(key, urgent=event is not None)
