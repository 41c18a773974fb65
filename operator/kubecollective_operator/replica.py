"""One replica of the operator. It always watches, and it acts for as long as it leads."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from kubecollective_operator import health, metrics, tokens
from kubecollective_operator.census import Census
from kubecollective_operator.coordinators import Coordinators
from kubecollective_operator.election import Election
from kubecollective_operator.kube import Json, Kube
from kubecollective_operator.login import Login
from kubecollective_operator.observer import Observer
from kubecollective_operator.reconciler import Reconciler
from kubecollective_operator.settings import Settings
from kubecollective_operator.tasks import until_one_ends
from kubecollective_operator.watches import Watches
from kubecollective_operator.workqueue import Key, WorkQueue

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
        self._lease_api = Kube(login, timeout=settings.lease_seconds / 3)
        self._election = Election(self._lease_api, settings)
        self._census = Census()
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
            queue, api = WorkQueue(), Kube(self._login, self._election.fence)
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
