"""One replica of the operator. It always watches, and reconciles only while it is the leader."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from kubecollective_operator.controller import health
from kubecollective_operator.controller.election import LeaderElection
from kubecollective_operator.controller.group_index import GroupIndex
from kubecollective_operator.controller.tasks import until_one_ends
from kubecollective_operator.controller.watches import Watches
from kubecollective_operator.controller.workqueue import GroupKey, WorkQueue
from kubecollective_operator.kube.api_server import ApiServer, Json
from kubecollective_operator.kube.credentials import ApiCredentials
from kubecollective_operator.model.settings import Settings
from kubecollective_operator.observe import tokens
from kubecollective_operator.observe.coordinators import CoordinatorConnections
from kubecollective_operator.observe.observer import Observer
from kubecollective_operator.reconciler import Reconciler
from kubecollective_operator.telemetry import metrics

_WORKERS = 16


@dataclass(frozen=True)
class _LeaderState:
    """State that is dropped when leadership ends, because another replica may lead next."""

    queue: WorkQueue
    observer: Observer


class Replica:
    def __init__(self, credentials: ApiCredentials, settings: Settings) -> None:
        self._credentials, self._settings = credentials, settings
        # The Lease has its own connection pool, so a renewal never waits behind other requests.
        self._lease_api = ApiServer(credentials, timeout=settings.lease_seconds / 3)
        self._election = LeaderElection(self._lease_api, settings)
        self._groups = GroupIndex()
        self._leader: _LeaderState | None = None
        metrics.QUEUE_DEPTH.set_function(lambda: len(self._leader.queue) if self._leader else 0)

    async def run(self) -> None:
        watches = Watches(self._credentials, self._settings)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._lease_api.close)
            server = await health.serve(self._election, watches, self._groups, self._settings)
            stack.push_async_callback(server.cleanup)
            watching = watches.run(self._group_changed, self._pod_changed, self._child_changed)
            await until_one_ends([watching, self._election.run(self._lead)])

    async def _lead(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            queue, api = WorkQueue(), ApiServer(self._credentials, self._election.check_leader)
            stack.push_async_callback(api.close)
            coordinators = CoordinatorConnections(queue.add, self._election.check_leader)
            stack.push_async_callback(coordinators.close)
            token_key = await tokens.load_key(api, self._settings.namespace)
            observer = Observer(api, coordinators, token_key)
            reconciler = Reconciler(api, observer, coordinators, self._settings)

            async def reconcile(group: GroupKey) -> float | None:
                requeue_after = await reconciler.reconcile(group)
                if requeue_after is None:  # The watch may have missed its deletion.
                    self._groups.remove(group)
                return requeue_after

            for group in self._groups.unready_first():
                queue.add(group, urgent=False)
            self._leader = _LeaderState(queue, observer)
            try:
                await queue.run(reconcile, _WORKERS)
            finally:
                self._leader = None

    def _group_changed(self, key: GroupKey, group: Json, event: str | None) -> None:
        if event == "DELETED":
            self._groups.remove(key)
        else:
            self._groups.update(key, group)
        if self._leader:
            self._leader.queue.add(key, urgent=event is not None)

    def _pod_changed(self, key: GroupKey, pod: Json, event: str | None) -> None:
        if self._leader:
            self._leader.observer.record_pod_event(key, pod)
        self._child_changed(key, pod, event)

    def _child_changed(self, key: GroupKey, _child: Json, event: str | None) -> None:
        if self._leader:
            self._leader.queue.add(key, urgent=event is not None)
