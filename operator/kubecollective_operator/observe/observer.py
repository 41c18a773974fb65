"""Builds the `Observation` of one group, from the API server and the group's coordinator."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable, MutableMapping

from cachetools import TLRUCache, TTLCache

from kubecollective.api import CollectiveGroup
from kubecollective_operator.controller.workqueue import GroupKey
from kubecollective_operator.kube import api_server
from kubecollective_operator.manifests.disruption import budget_name
from kubecollective_operator.model import names
from kubecollective_operator.model.observation import (
    Cause,
    ConnectionState,
    Json,
    Observation,
    ObservedCluster,
    ObservedNode,
    ObservedPod,
    ObservedPolicy,
    PodEvent,
    as_running,
    coordinator_address,
    find_condition,
    find_disruption,
    live_head,
)
from kubecollective_operator.model.timestamps import seconds
from kubecollective_operator.observe import tokens
from kubecollective_operator.observe.coordinators import CoordinatorConnections
from kubecollective_operator.plan import conditions, pod_problems

#: A huge group must leave connections free for the other groups.
_MAX_CONCURRENT_NODE_READS = 8
_NO_PULL_SECRET = "FailedToRetrieveImagePullSecret"


class Observer:
    def __init__(
        self, api: api_server.ApiServer, coordinators: CoordinatorConnections, token_key: bytes
    ) -> None:
        self._api, self._coordinators, self._token_key = api, coordinators, token_key
        #: Why the API server rejected the last attempt to create a group's RayCluster.
        self.creation_errors: dict[GroupKey, Cause] = {}
        self._nodes: MutableMapping[str, ObservedNode] = TLRUCache(10_000, _node_expiry)
        self._disruptions: MutableMapping[GroupKey, dict[str, Cause]] = TTLCache(10_000, ttl=300)
        self._pod_versions: MutableMapping[GroupKey, str] = TTLCache(100_000, ttl=300)
        self._pod_events: MutableMapping[str, PodEvent | None] = TTLCache(10_000, ttl=10)
        self._node_reads = asyncio.Semaphore(_MAX_CONCURRENT_NODE_READS)

    def token(self, group: CollectiveGroup) -> str:
        return tokens.group_token(self._token_key, group.metadata.uid)

    def record_pod_event(self, key: GroupKey, pod: Json) -> None:
        """Remember a pod's resourceVersion, and why it is being evicted.

        The pod may be gone before its group is next reconciled.
        """
        self._pod_versions[key] = pod["metadata"]["resourceVersion"]
        if find_condition(pod, "Ready", "False"):  # Its node may be lost: read that again.
            self._nodes.pop(pod["spec"].get("nodeName", ""), None)
        self._record_disruption(key, pod)

    def _record_disruption(self, key: GroupKey, pod: Json) -> None:
        if cause := find_disruption(pod):
            disruption = {pod["metadata"]["name"]: cause}
            self._disruptions[key] = self._disruptions.get(key, {}) | disruption

    async def observe(self, key: GroupKey) -> Observation | None:
        """Read the group's current state. Returns None if the group is gone."""
        stored = await self._api.get(api_server.GROUPS, *key)
        if stored is None:
            self._coordinators.disconnect(key)
            self.creation_errors.pop(key, None)
            return None
        group = CollectiveGroup.model_validate(stored)
        cluster, pods = await self._children(key, group)
        secret = names.secret_name(key.name, self.token(group))
        had_cluster = cluster or group.status.secret_uid
        budget = await self._disruption_budget(group, cluster)
        return Observation(
            group=as_running(group, cluster),
            secret=secret,
            cluster=cluster,
            pods=pods,
            nodes=await self._nodes_of(group, pods),
            has_disruption_budget=bool(budget),
            budget_pods=budget["spec"].get("minAvailable") if budget else None,
            network_policy=await self._network_policy(group, secret) if had_cluster else None,
            pod_events=await self._events_of_awaited_pod(key, pods),
            queue_message=await self._queue_message(key, cluster),
            connection=self._connection_state(key, group, pods),
            creation_error=self.creation_errors.get(key),
            disruptions=self._disruptions.get(key, {}),
            now=time.time(),
        )

    async def _children(
        self, key: GroupKey, group: CollectiveGroup
    ) -> tuple[ObservedCluster | None, tuple[ObservedPod, ...]]:
        metadata = group.metadata
        stored, listed = await asyncio.gather(
            self._api.get(
                api_server.RAY_CLUSTERS, metadata.namespace, names.cluster_name(metadata.name)
            ),
            self._pods(group),
        )
        for pod in listed:  # The list may be ahead of the watch.
            self._record_disruption(key, pod)
        cluster = ObservedCluster.parse(stored) if stored else None
        foreign = cluster.uid if cluster and cluster.owner_uid != metadata.uid else None
        return cluster, tuple(
            p for p in map(ObservedPod.parse, listed) if p and p.cluster_uid != foreign
        )

    async def _pods(self, group: CollectiveGroup) -> list[Json]:
        """List the group's pods, from the API server's cache if possible.

        An uncached list may read all of the namespace's pods from etcd. The cached one is at least
        as new as the group's latest pod event. But a missing pod is confirmed with an uncached
        list, because the plan may react by replacing the RayCluster.
        """
        key = GroupKey(group.metadata.namespace, group.metadata.name)
        query = (api_server.PODS, key.namespace, f"{names.UID_LABEL}={group.metadata.uid}")
        try:
            pods = await self._api.list_objects(*query, self._pod_versions.get(key, "0"))
        except api_server.ApiUnavailable:
            self._pod_versions.pop(key, None)  # A restored etcd may never reach this version.
            raise
        if (recorded := group.status.coordinator) and recorded.pod:
            expected = {recorded.pod, *(n for role in group.status.workers for n in role.pod_names)}
            if expected - {pod["metadata"]["name"] for pod in pods}:
                return await self._api.list_objects(*query)
        return pods

    def _connection_state(
        self, key: GroupKey, group: CollectiveGroup, pods: tuple[ObservedPod, ...]
    ) -> ConnectionState:
        head = live_head(pods)
        if head is None or not head.ip:
            self._coordinators.disconnect(key)
            return ConnectionState()
        return self._coordinators.state(key, coordinator_address(head), self.token(group))

    async def _disruption_budget(
        self, group: CollectiveGroup, cluster: ObservedCluster | None
    ) -> Json | None:
        if cluster is None or not group.spec.is_job:
            return None
        return await self._api.get(
            api_server.DISRUPTION_BUDGETS, group.metadata.namespace, budget_name(cluster)
        )

    async def _network_policy(self, group: CollectiveGroup, secret: str) -> ObservedPolicy | None:
        stored = await self._api.get(
            api_server.NETWORK_POLICIES, group.metadata.namespace, names.network_policy_name(group)
        )
        return ObservedPolicy.parse(stored, secret) if stored else None

    async def _events_of_awaited_pod(
        self, key: GroupKey, pods: tuple[ObservedPod, ...]
    ) -> dict[str, PodEvent]:
        """Read a slow pod's latest Event: only that tells of a volume that cannot be mounted."""
        pod = pod_problems.first_being_created(pods, time.time())
        if pod is None:
            return {}
        try:
            latest = self._pod_events[pod.uid]
        except KeyError:
            events = await self._api.list_events(key.namespace, pod.uid)
            latest = self._pod_events[pod.uid] = _latest_event(events)
        return {pod.name: latest} if latest else {}

    async def _queue_message(self, key: GroupKey, cluster: ObservedCluster | None) -> str:
        if cluster is None or not (cluster.suspended and cluster.queue):
            return ""
        try:
            selector = f"kueue.x-k8s.io/job-uid={cluster.uid}"
            workloads = await self._api.list_objects(api_server.WORKLOADS, key.namespace, selector)
        except api_server.ApiStatusError:  # Another Kueue version: wait without its message.
            return ""
        causes = (find_condition(workload, "QuotaReserved", "False") for workload in workloads)
        return next((cause.message for cause in causes if cause), "")

    async def _nodes_of(
        self, group: CollectiveGroup, pods: Iterable[ObservedPod]
    ) -> dict[str, ObservedNode]:
        """Read the pods' nodes, unless the group is Ready and all is known that they could tell."""
        placed = {pod.name for role in group.status.workers for pod in role.pods}
        placed |= {s.name for role in group.status.workers for s in role.spares or () if s.ready}
        placed |= {pod.name for pod in pods if pod.is_cpu_pod and pod.ready_since}
        all_placed = all(pod.role is None or pod.name in placed for pod in pods)
        spec = group.spec
        sends_labels = spec.topology_keys and any(map(spec.chooses_members, spec.workers))
        if all_placed and not sends_labels and conditions.is_true(group.status, conditions.READY):
            return {}
        nodes = sorted({pod.node for pod in pods if pod.node})
        return dict(zip(nodes, await asyncio.gather(*map(self._node, nodes)), strict=True))

    async def _node(self, name: str) -> ObservedNode:
        if (node := self._nodes.get(name)) is None:
            try:
                async with self._node_reads:
                    stored = await self._api.get(api_server.NODES, "", name)
                node = ObservedNode.parse(stored) if stored else ObservedNode(ready=False)
            except api_server.ApiStatusError as error:
                if error.status != api_server.FORBIDDEN:
                    raise
                node = ObservedNode()  # The chart was installed without its ClusterRoles.
            self._nodes[name] = node
        return node


def _latest_event(events: list[Json]) -> PodEvent | None:
    def order(event: Json) -> tuple[float, bool]:
        return seconds(event.get("lastTimestamp")), event.get("type") == "Warning"

    # The chart's pull secret need not exist in every namespace. If it must, the pull fails.
    events = [event for event in events if event.get("reason") != _NO_PULL_SECRET]
    if not events:
        return None
    latest = max(events, key=order)
    return PodEvent(latest.get("reason", ""), latest.get("message", ""), warning=order(latest)[1])


def _node_expiry(_name: str, node: ObservedNode, now: float) -> float:
    return now + (20 if node.ready else 3)
