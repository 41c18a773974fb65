"""The operator's whole loop for one group: observe, plan, report, act."""

from __future__ import annotations

import logging
import random
from dataclasses import dataclass

from kubecollective.api import CollectiveGroup, GroupStatus
from kubecollective_operator.controller.workqueue import Key
from kubecollective_operator.kube import api_server
from kubecollective_operator.manifests.disruption import budget_name, disruption_budget
from kubecollective_operator.manifests.event import event
from kubecollective_operator.manifests.network import network_policy
from kubecollective_operator.manifests.raycluster import ray_cluster, resize_patch
from kubecollective_operator.manifests.secret import token_secret
from kubecollective_operator.model import names
from kubecollective_operator.model.observation import Cause, Observation
from kubecollective_operator.model.settings import Settings
from kubecollective_operator.observe.coordinators import Coordinators
from kubecollective_operator.observe.observer import Observer
from kubecollective_operator.plan import actions, plan
from kubecollective_operator.plan.announcements import announcements
from kubecollective_operator.plan.milestones import Formed, Recovered, milestone
from kubecollective_operator.telemetry import metrics

RESYNC_SECONDS = 900

_log = logging.getLogger(__name__)
_NO_KUBERAY = Cause(
    "KubeRayMissing",
    "The cluster has no rayclusters.ray.io resource. Install KubeRay 1.5 or later.",
)


@dataclass(frozen=True)
class Reconciler:
    api: api_server.ApiServer
    observer: Observer
    coordinators: Coordinators
    settings: Settings

    async def reconcile(self, key: Key) -> float | None:
        seen = await self.observer.observe(key)
        if seen is None:
            return None
        planned = plan(seen)
        try:
            # The status goes first: a grant of epochs must be stored before it is used.
            version = await self._report(key, seen, planned.status)
            for action in planned.actions:
                await self._act(key, seen.group, version, action)
        except api_server.ApiStatusError as error:
            if error.status not in (api_server.CONFLICT, api_server.NOT_FOUND):
                raise
            return 0.1  # The group changed after it was read.
        return planned.again or RESYNC_SECONDS * random.uniform(0.5, 1)

    async def _report(self, key: Key, seen: Observation, status: GroupStatus) -> str:
        """Store the status if it changed, and announce the change. Return the group's version."""
        group, version = seen.group, seen.group.metadata.resource_version
        if status == group.status:
            return version
        version = await self.api.replace_field(
            api_server.GROUPS, *key, version, "/status", status.to_dict()
        )
        match milestone(group.status, status, seen.now):
            case Formed(seconds):
                metrics.TIME_TO_READY.observe(seconds)
            case Recovered(reason, seconds):
                metrics.recovered(reason, seconds)
        for news in announcements(group.status, status):
            _log.info("%s: %s", news.reason, news.message)
            try:
                await self.api.create(
                    api_server.EVENTS,
                    event(group, news.reason, news.message, news.warning, seen.now),
                )
            except (
                api_server.ApiStatusError
            ) as error:  # A namespace that is being deleted takes no Events.
                _log.debug("Cannot create an Event: %s", error)
        return version

    async def _act(
        self, key: Key, group: CollectiveGroup, version: str, action: actions.Action
    ) -> None:
        api, namespace = self.api, key.namespace
        others = [name for name in group.metadata.finalizers if name != names.FINALIZER]
        match action:
            case actions.AddFinalizer():
                finalizers = [*others, names.FINALIZER]
                await api.replace_field(api_server.GROUPS, *key, version, _FINALIZERS, finalizers)
            case actions.RemoveFinalizer():
                await api.replace_field(api_server.GROUPS, *key, version, _FINALIZERS, others)
            case actions.CreateCluster():
                await self._create_cluster(key, group)
            case actions.DeleteCluster(cluster):
                await api.delete(api_server.RAY_CLUSTERS, namespace, cluster.name, cluster.uid)
            case actions.Resize(cluster, role, replicas, remove):
                patch = resize_patch(list(cluster.replicas).index(role), role, replicas, remove)
                await api.patch(api_server.RAY_CLUSTERS, namespace, cluster.name, patch)
            case actions.RemovePod(pod):
                await api.delete(api_server.PODS, namespace, pod.name, pod.uid, at_once=True)
            case actions.Shield(cluster, wanted=True):
                await api.create(api_server.BUDGETS, disruption_budget(group, cluster))
            case actions.Shield(cluster, wanted=False):
                await api.delete(api_server.BUDGETS, namespace, budget_name(cluster))
            case actions.Instruct(desired):
                self.coordinators.instruct(key, desired)

    async def _create_cluster(self, key: Key, group: CollectiveGroup) -> None:
        """A refusal is no error of ours: the next plan shows it to the user, and tries again."""
        secret = token_secret(group, self.observer.token(group))
        cluster = ray_cluster(group, self.settings, secret["metadata"]["name"])
        try:
            await self.api.create(api_server.SECRETS, secret)
            await self.api.create(api_server.NETWORK_POLICIES, network_policy(group))
            await self.api.create(api_server.RAY_CLUSTERS, cluster)
        except api_server.ApiStatusError as error:
            reason = "QuotaExceeded" if "quota" in error.message else "CreationRefused"
            missing = error.status == api_server.NOT_FOUND
            self.observer.refusals[key] = _NO_KUBERAY if missing else Cause(reason, error.message)
        else:
            self.observer.refusals.pop(key, None)


_FINALIZERS = "/metadata/finalizers"
