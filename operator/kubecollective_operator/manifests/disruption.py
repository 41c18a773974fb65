"""The PodDisruptionBudget that keeps a node drain from evicting a running job's pods."""

from __future__ import annotations

from typing import Any

from kubecollective.api import CPU_GROUP, CollectiveGroup
from kubecollective_operator.model import names
from kubecollective_operator.model.observation import ObservedCluster


def budget_name(cluster: ObservedCluster) -> str:
    return f"{cluster.name}-{cluster.uid[:8]}"


def pods_to_keep(group: CollectiveGroup) -> int:
    """All but CPU pods: a budget that let one go could not keep it from being the head."""
    return 1 + sum(role.pod_count for role in group.spec.workers)


def disruption_budget(group: CollectiveGroup, cluster: ObservedCluster) -> dict[str, Any]:
    """Build the budget. The RayCluster owns it, so it is deleted together with the pods."""
    owner = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "name": cluster.name}
    selector: dict[str, Any] = {"matchLabels": names.labels(group)}
    if group.spec.cpu_pods:  # Each would count in place of a pod that must stay.
        others = {"key": "ray.io/group", "operator": "NotIn", "values": [CPU_GROUP]}
        selector["matchExpressions"] = [others]
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": names.child_metadata(group, budget_name(cluster))
        | {"ownerReferences": [owner | {"uid": cluster.uid}]},
        "spec": {
            # `maxUnavailable` would need an owner that has a scale subresource.
            "minAvailable": pods_to_keep(group),
            "selector": selector,
        },
    }
