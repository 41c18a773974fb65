"""Reads the present state of one group: live from the API server, and from its coordinator."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable, MutableMapping

from cachetools import TLRUCache, TTLCache

from kubecollective.api import CollectiveGroup
from kubecollective_operator.controller.workqueue import Key
from kubecollective_operator.kube import api_server
from kubecollective_operator.manifests.disruption import budget_name
from kubecollective_operator.model import names
from kubecollective_operator.model.observation import (
    Cause,
    Contact,
    Json,
    Observation,
    ObservedCluster,
    ObservedNode,
    ObservedPod,
    condition,
    coordinator_address,
    live_head,
)
from kubecollective_operator.observe import tokens
from kubecollective_operator.observe.coordinators import Coordinators
from kubecollective_operator.plan import conditions

_DISRUPTIONS = {"PreemptionByScheduler": "Preempted", "DeletionByTaintManager": "NodeLost"}
#: At once. A huge group must leave connections for the others.
_NODE_READS = 8


class Observer:
    def __init__(self, api: api_server.ApiServer, coordinators: Coordinators, key: bytes) -> None:
        self._api, self._coordinators, self._key = api, coordinators, key
        #: Why the last attempt to create a group's cluster was refused.
        self.refusals: dict[Key, Cause] = {}
        self._nodes: MutableMapping[str, ObservedNode] = TLRUCache(10_000, _node_expiry)
        self._disruptions: MutableMapping[Key, dict[str, Cause]] = TTLCache(10_000, ttl=300)
        self._pod_versions: MutableMapping[Key, str] = TTLCache(100_000, ttl=300)
        self._node_reads = asyncio.Semaphore(_NODE_READS)

    def token(self, group: CollectiveGroup) -> str:
        return tokens.group_token(self._key, group.metadata.uid)

    def note_pod(self, key: Key, pod: Json) -> None:
        """Keep why a pod is being removed. It may be gone before its group is next looked at."""
        self._pod_versions[key] = pod["metadata"]["resourceVersion"]
        if condition(pod, "Ready", "False"):  # as each pod is marked when its node is lost
            self._nodes.pop(pod["spec"].get("nodeName", ""), None)
        if cause := condition(pod, "DisruptionTarget", "True"):
            reason = _DISRUPTIONS.get(cause.reason, "Evicted")
            noted = {pod["metadata"]["name"]: Cause(reason, cause.message)}
            self._disruptions[key] = self._disruptions.get(key, {}) | noted

    async def observe(self, key: Key) -> Observation | None:
        """None if the group is gone."""
        stored = await self._api.get(api_server.GROUPS, *key)
        if stored is None:
            self._coordinators.hang_up(key)
            self.refusals.pop(key, None)
            return None
        group = CollectiveGroup.model_validate(stored)
        cluster, pods = await self._children(group)
        return Observation(
            group=group,
            secret=names.secret_name(key.name, self.token(group)),
            cluster=cluster,
            pods=pods,
            nodes=await self._nodes_of(group, pods),
            has_budget=await self._has_budget(group, cluster),
            queue_message=await self._queue_message(key, cluster),
            contact=self._contact(key, group, pods),
            refusal=self.refusals.get(key),
            disruptions=self._disruptions.get(key, {}),
            now=time.time(),
        )

    async def _children(
        self, group: CollectiveGroup
    ) -> tuple[ObservedCluster | None, tuple[ObservedPod, ...]]:
        metadata = group.metadata
        stored, listed = await asyncio.gather(
            self._api.get(
                api_server.RAY_CLUSTERS, metadata.namespace, names.cluster_name(metadata.name)
            ),
            self._pods(group),
        )
        cluster = ObservedCluster.parse(stored) if stored else None
        foreign = cluster.uid if cluster and cluster.owner_uid != metadata.uid else None
        return cluster, tuple(
            p for p in map(ObservedPod.parse, listed) if p and p.cluster_uid != foreign
        )

    async def _pods(self, group: CollectiveGroup) -> list[Json]:
        """Ask the API server's cache: for a live answer it may read all the namespace's pods.

        The answer is at least as new as the group's latest event. But that a pod is gone is
        believed only from a live answer, because the cure may be a new cluster.
        """
        key = Key(group.metadata.namespace, group.metadata.name)
        wanted = (api_server.PODS, key.namespace, f"{names.UID_LABEL}={group.metadata.uid}")
        try:
            pods = await self._api.select(*wanted, self._pod_versions.get(key, "0"))
        except api_server.ApiUnavailable:
            self._pod_versions.pop(key, None)  # After a restore of etcd it may never be reached.
            raise
        if (known := group.status.coordinator) and known.pod:
            expected = {known.pod, *(p.name for role in group.status.workers for p in role.pods)}
            if expected - {pod["metadata"]["name"] for pod in pods}:
                return await self._api.select(*wanted)
        return pods

    def _contact(self, key: Key, group: CollectiveGroup, pods: tuple[ObservedPod, ...]) -> Contact:
        head = live_head(pods)
        if head is None or not head.ip:
            self._coordinators.hang_up(key)
            return Contact()
        return self._coordinators.contact(key, coordinator_address(head), self.token(group))

    async def _has_budget(self, group: CollectiveGroup, cluster: ObservedCluster | None) -> bool:
        if cluster is None or not group.spec.is_job:
            return False
        return bool(
            await self._api.get(api_server.BUDGETS, group.metadata.namespace, budget_name(cluster))
        )

    async def _queue_message(self, key: Key, cluster: ObservedCluster | None) -> str:
        if cluster is None or not (cluster.suspended and cluster.queue):
            return ""
        try:
            selector = f"kueue.x-k8s.io/job-uid={cluster.uid}"
            workloads = await self._api.select(api_server.WORKLOADS, key.namespace, selector)
        except (
            api_server.ApiStatusError
        ):  # Another version of Kueue. The group then waits without its words.
            return ""
        causes = (condition(workload, "QuotaReserved", "False") for workload in workloads)
        return next((cause.message for cause in causes if cause), "")

    async def _nodes_of(
        self, group: CollectiveGroup, pods: Iterable[ObservedPod]
    ) -> dict[str, ObservedNode]:
        """Nodes matter only to a group that is unready, or has a pod without ranks."""
        placed = {pod.name for role in group.status.workers for pod in role.pods}
        all_placed = all(pod.role is None or pod.name in placed for pod in pods)
        if all_placed and conditions.is_true(group.status, conditions.READY):
            return {}
        wanted = sorted({pod.node for pod in pods if pod.node})
        return dict(zip(wanted, await asyncio.gather(*map(self._node, wanted)), strict=True))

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


def _node_expiry(_name: str, node: ObservedNode, now: float) -> float:
    return now + (20 if node.ready else 3)
