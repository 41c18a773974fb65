"""Reconciles one group: observe it, make a plan, write the status, and apply the actions."""

from __future__ import annotations

import logging
import random
from collections.abc import MutableMapping
from dataclasses import dataclass, field
from functools import partial

from cachetools import TTLCache

from kubecollective.api import GroupStatus
from kubecollective_operator.controller.workqueue import GroupKey
from kubecollective_operator.kube import api_server
from kubecollective_operator.manifests.disruption import budget_name, disruption_budget
from kubecollective_operator.manifests.event import event
from kubecollective_operator.manifests.network import has_host_network, network_policy
from kubecollective_operator.manifests.pods import release_patch
from kubecollective_operator.manifests.raycluster import avoidance_patch, ray_cluster, resize_patch
from kubecollective_operator.manifests.secret import log_secret, token_secret
from kubecollective_operator.model import names
from kubecollective_operator.model.observation import Cause, Json, Observation
from kubecollective_operator.model.settings import Settings
from kubecollective_operator.observe.coordinators import CoordinatorConnections
from kubecollective_operator.observe.namespace import read_rules
from kubecollective_operator.observe.observer import Observer
from kubecollective_operator.plan import actions, plan
from kubecollective_operator.plan.events import StatusEvent, events_for
from kubecollective_operator.plan.time_to_ready import BecameReady, Recovered, ready_transition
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
    coordinators: CoordinatorConnections
    settings: Settings
    #: The refused repairs that have an Event, by the group's uid. An Event is kept for an hour.
    _refusals: MutableMapping[tuple[str, str], bool] = field(
        default_factory=lambda: TTLCache(10_000, ttl=3600), init=False
    )

    async def reconcile(self, key: GroupKey) -> float | None:
        """Return the seconds until the next reconcile, or None if the group is gone."""
        observed = await self.observer.observe(key)
        if observed is None:
            return None
        planned = plan(observed)
        try:
            # Write the status first: a grant of epochs must be stored before it is used.
            version = await self._write_status(key, observed, planned.status)
            for action in planned.actions:
                await self._apply(key, observed, version, action)
        except api_server.ApiStatusError as error:
            if error.status not in (api_server.CONFLICT, api_server.NOT_FOUND):
                raise
            return 0.1  # The group changed after it was read.
        return planned.requeue_after or RESYNC_SECONDS * random.uniform(0.5, 1)

    async def _write_status(self, key: GroupKey, observed: Observation, status: GroupStatus) -> str:
        """Write the status if it changed, with its Events and metrics.

        Returns the group's resourceVersion.
        """
        group, version = observed.group, observed.group.metadata.resource_version
        if status == group.status:
            return version
        version = await self.api.replace_field(
            api_server.GROUPS, *key, version, "/status", status.to_dict()
        )
        match ready_transition(group.status, status, observed.now):
            case BecameReady(seconds):
                metrics.TIME_TO_READY.observe(seconds)
            case Recovered(reason, seconds):
                metrics.observe_recovery(reason, seconds)
        for change in events_for(group.status, status, observed.connection.report):
            await self._emit(observed, change)
        return version

    async def _emit(self, observed: Observation, change: StatusEvent) -> None:
        _log.info("%s: %s", change.reason, change.message)
        body = event(observed.group, change.reason, change.message, change.warning, observed.now)
        try:
            await self.api.create(api_server.EVENTS, body)
        except api_server.ApiStatusError as error:  # as in a namespace that is being deleted
            _log.debug("Cannot create an Event: %s", error)

    async def _apply(
        self, key: GroupKey, observed: Observation, version: str, action: actions.Action
    ) -> None:
        api, group, namespace = self.api, observed.group, key.namespace
        others = [name for name in group.metadata.finalizers if name != names.FINALIZER]
        match action:
            case actions.AddFinalizer():
                finalizers = [*others, names.FINALIZER]
                await api.replace_field(api_server.GROUPS, *key, version, _FINALIZERS, finalizers)
            case actions.RemoveFinalizer():
                await api.replace_field(api_server.GROUPS, *key, version, _FINALIZERS, others)
            case actions.ApplyScale(replicas):
                await api.patch(api_server.GROUPS, *key, _scale_patch(version, replicas))
            case actions.CreateCluster():
                await self._create_cluster(key, observed)
            case actions.RepairSecretAndPolicy():
                await self._repair_policy(observed, await self._repair_secret(observed))
            case actions.DeleteCluster(cluster):
                await api.delete(api_server.RAY_CLUSTERS, namespace, cluster.name, cluster.uid)
            case actions.ResizeRole(cluster, role, replicas, remove):
                patch = resize_patch(list(cluster.replicas).index(role), role, replicas, remove)
                await api.patch(api_server.RAY_CLUSTERS, namespace, cluster.name, patch)
            case actions.AvoidNodes(cluster, nodes):
                patch = avoidance_patch(group, nodes)
                await api.patch(api_server.RAY_CLUSTERS, namespace, cluster.name, patch)
            case actions.DeletePod(pod):
                await api.delete(api_server.PODS, namespace, pod.name, pod.uid)
            case actions.RemovePod(pod):
                await api.delete(api_server.PODS, namespace, pod.name, pod.uid, force=True)
                if pod.has_finalizers:
                    await api.patch(api_server.PODS, namespace, pod.name, release_patch())
            case actions.SetDisruptionBudget(cluster, present=True):
                await api.create(api_server.DISRUPTION_BUDGETS, disruption_budget(group, cluster))
            case actions.SetDisruptionBudget(cluster, present=False):
                await api.delete(api_server.DISRUPTION_BUDGETS, namespace, budget_name(cluster))
            case actions.SendDesiredState(desired):
                self.coordinators.send_desired_state(key, desired)
            case actions.SaveLog(epoch, secret):
                self.coordinators.save_log(key, epoch, partial(self._store_log, observed, secret))

    async def _store_log(self, observed: Observation, secret: str, packed: bytes) -> bool:
        try:
            await self.api.create(api_server.SECRETS, log_secret(observed.group, secret, packed))
        except api_server.ApiStatusError as error:
            message = f"An attempt's log will go with its pods: {error.message}"
            await self._emit(observed, StatusEvent("LogNotSaved", message, warning=True))
            return False
        return True

    async def _create_cluster(self, key: GroupKey, observed: Observation) -> None:
        """Create the Secret, the NetworkPolicy and the RayCluster.

        A rejection is not a reconcile error. The next plan shows it in the status, and retries.
        """
        rules = await read_rules(self.api, observed.group, self.settings)
        cluster = ray_cluster(observed.group, self.settings, observed.secret, rules)
        policy = observed.network_policy
        try:
            if not (policy and policy.secret_uid):  # A full quota refuses even what exists.
                await self._put_policy(observed, await self._create_secret(observed))
            if policy and policy.for_host_network != has_host_network(observed.group):
                await self._update_policy(observed)
            await self.api.create(api_server.RAY_CLUSTERS, cluster)
        except api_server.ApiStatusError as error:
            reason = "QuotaExceeded" if "quota" in error.message else "CreationRefused"
            missing = error.status == api_server.NOT_FOUND
            self.observer.creation_errors[key] = (
                _NO_KUBERAY if missing else Cause(reason, error.message)
            )
        else:
            self.observer.creation_errors.pop(key, None)

    async def _update_policy(self, observed: Observation) -> None:
        """The policy outlives the RayCluster, and so may be that of an earlier spec."""
        policy = network_policy(observed.group, observed.secret, None)
        metadata, change = (
            policy["metadata"],
            {"op": "add", "path": "/spec", "value": policy["spec"]},
        )
        await self.api.patch(
            api_server.NETWORK_POLICIES, metadata["namespace"], metadata["name"], [change]
        )

    async def _repair_secret(self, observed: Observation) -> str | None:
        what = f"Secret {observed.secret}"
        try:
            new_uid = await self._create_secret(observed)
        except api_server.ApiStatusError as error:
            # A full quota refuses even a Secret that exists. Only the policy's owners tell.
            if not observed.group.status.secret_uid:
                await self._emit_refusal(observed, f"{what} may be missing", error)
            elif observed.network_policy:
                await self._emit_refusal(observed, f"{what} is missing", error)
            return None
        if new_uid:
            await self._emit_repair(observed, what)
        return new_uid

    async def _repair_policy(self, observed: Observation, new_secret_uid: str | None) -> None:
        what = f"NetworkPolicy {names.network_policy_name(observed.group)}"
        try:
            if await self._put_policy(observed, new_secret_uid):
                await self._emit_repair(observed, what)
        except api_server.ApiStatusError as error:
            state = "lacks its Secret as an owner" if observed.network_policy else "is missing"
            await self._emit_refusal(observed, f"{what} {state}", error)

    async def _emit_repair(self, observed: Observation, what: str) -> None:
        message = f"The {what} was missing, and has been created again."
        await self._emit(observed, StatusEvent("Repaired", message, warning=True))

    async def _emit_refusal(
        self, observed: Observation, fault: str, error: api_server.ApiStatusError
    ) -> None:
        if (refusal := (observed.group.metadata.uid, fault)) not in self._refusals:
            message = f"The {fault}, and its repair is refused: {error.message}"
            await self._emit(observed, StatusEvent("RepairRefused", message, warning=True))
            self._refusals[refusal] = True

    async def _create_secret(self, observed: Observation) -> str | None:
        """Create the Secret if it is missing, and then return its uid."""
        secret = token_secret(observed.group, self.observer.token(observed.group))
        return await self.api.create(api_server.SECRETS, secret)

    async def _put_policy(self, observed: Observation, new_secret_uid: str | None) -> bool:
        """Create the policy, or make a new Secret its owner. Return whether it was missing."""
        api, group = self.api, observed.group
        policy = network_policy(group, observed.secret, new_secret_uid or group.status.secret_uid)
        if not observed.network_policy and await api.create(api_server.NETWORK_POLICIES, policy):
            return True
        if new_secret_uid:
            metadata = policy["metadata"]
            owners = {"op": "add", "path": _OWNERS, "value": metadata["ownerReferences"]}
            await api.patch(
                api_server.NETWORK_POLICIES, metadata["namespace"], metadata["name"], [owners]
            )
        return False


def _scale_patch(version: str, replicas: int) -> list[Json]:
    return [
        {"op": "replace", "path": "/metadata/resourceVersion", "value": version},
        {"op": "add", "path": "/spec/workers/0/replicas", "value": replicas},
        {"op": "remove", "path": "/spec/replicas"},
    ]


_FINALIZERS = "/metadata/finalizers"
_OWNERS = "/metadata/ownerReferences"
