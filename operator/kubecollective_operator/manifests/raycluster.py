"""The RayCluster of a group. After its creation, only its sizes and avoided nodes change."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kubecollective.api import CPU_GROUP, CollectiveGroup, CpuPods, Role
from kubecollective_operator.manifests import network, pods
from kubecollective_operator.manifests.merge import merge
from kubecollective_operator.model import names
from kubecollective_operator.model.namespace import NamespaceRules
from kubecollective_operator.model.settings import Settings

#: Queues and gang schedulers read their labels on the RayCluster.
_SCHEDULING_LABELS = (
    "kueue.x-k8s.io/",
    "kai.scheduler/",
    "volcano.sh/",
    "yunikorn.apache.org/",
    "ray.io/gang-scheduling-enabled",
    "ray.io/priority-class-name",
    "ray.io/scheduler-name",
)
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def ray_cluster(
    group: CollectiveGroup, settings: Settings, secret: str, rules: NamespaceRules | None = None
) -> dict[str, Any]:
    templates = pods.PodTemplates(group, settings, secret, rules or NamespaceRules())
    metadata = names.child_metadata(group, names.cluster_name(group.metadata.name))
    labels = group.metadata.labels
    metadata["labels"] |= {key: labels[key] for key in labels if key.startswith(_SCHEDULING_LABELS)}
    metadata["annotations"] = {
        names.SPEC_HASH_ANNOTATION: names.spec_hash(group.spec),
        names.SECRET_ANNOTATION: secret,
        names.MEMBERSHIP_ANNOTATION: "coordinator",
    }
    if avoided := group.status.avoided_nodes or []:
        metadata["annotations"][names.AVOIDED_ANNOTATION] = " ".join(avoided)
    # KubeRay puts `rayStartParams` into a shell command unquoted, so no user's text goes there.
    head = {
        "num-cpus": "0",
        "num-gpus": "0",
        "no-monitor": "true",
        "include-dashboard": str(group.spec.head.dashboard).lower(),
        **_log_monitor(group),
        **_for_host_network(group, group.spec.head.template),
    }
    workers = [
        _worker_group(group, role, _off_nodes(templates.worker(role), avoided))
        for role in group.spec.workers
    ]
    if cpu_pods := group.spec.cpu_pods:  # Last, since patches find a role by its index.
        workers.append(_cpu_group(group, cpu_pods, templates.cpu_pod(cpu_pods)))
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayCluster",
        "metadata": metadata,
        "spec": {
            "headGroupSpec": {
                "rayStartParams": head,
                "template": _off_nodes(templates.head(), avoided),
            },
            "workerGroupSpecs": workers,
        },
    }


def resize_patch(index: int, role: str, replicas: int, remove: Sequence[str]) -> list[Any]:
    """Return a JSON patch of one role's size. It keeps what other controllers have added."""
    path = f"/spec/workerGroupSpecs/{index}"
    values = {
        **dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), replicas),
        "scaleStrategy": {"workersToDelete": list(remove)},
    }
    return [
        {"op": "test", "path": f"{path}/groupName", "value": role},
        *({"op": "add", "path": f"{path}/{name}", "value": v} for name, v in values.items()),
    ]


def avoidance_patch(group: CollectiveGroup, nodes: Sequence[str]) -> list[Any]:
    """Return a JSON patch after which new worker pods stay off these nodes, and off no others."""
    key = names.AVOIDED_ANNOTATION.replace("/", "~1")
    patch = [{"op": "add", "path": f"/metadata/annotations/{key}", "value": " ".join(nodes)}]
    for index, role in enumerate(group.spec.workers):
        path = f"/spec/workerGroupSpecs/{index}"
        affinity = _off_nodes({"spec": {}} | role.template, nodes)["spec"].get("affinity", {})
        patch += [
            {"op": "test", "path": f"{path}/groupName", "value": role.role},
            {"op": "add", "path": f"{path}/template/spec/affinity", "value": affinity},
        ]
    return patch


def _off_nodes(template: dict[str, Any], nodes: Sequence[str]) -> dict[str, Any]:
    """A node must match only one term, so each of the user's gets the new requirements."""
    if not nodes:
        return template
    own = template["spec"].get("affinity", {}).get("nodeAffinity", {}).get(_REQUIRED, {})
    # A requirement on a field takes a single value.
    others = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes]
    terms = [
        term | {"matchFields": [*term.get("matchFields", ()), *others]}
        for term in own.get("nodeSelectorTerms") or [{}]
    ]
    affinity = {"nodeAffinity": {_REQUIRED: {"nodeSelectorTerms": terms}}}
    return merge(template, {"spec": {"affinity": affinity}})


def _log_monitor(group: CollectiveGroup) -> dict[str, str]:
    # Only Ray jobs need the log monitor. KubeRay would read "false" as a flag, and drop it.
    return {} if group.spec.head.dashboard else {"include-log-monitor": "0"}


def _for_host_network(group: CollectiveGroup, template: dict[str, Any]) -> dict[str, str]:
    if not network.has_host_network(group):
        return {}
    ports = {  # The network policy must know them.
        "node-manager-port": str(pods.RAYLET_PORT),
        "object-manager-port": str(network.OBJECT_MANAGER_PORT),
    }
    # Ray would take the address that leads to the head, which on a node may be a tunnel's.
    address = {"node-ip-address": f"${pods.POD_IP_VARIABLE}"}
    return ports | (address if pods.on_host_network(template) else {})


def _worker_group(group: CollectiveGroup, role: Role, template: dict[str, Any]) -> dict[str, Any]:
    return {
        "groupName": role.role,
        "replicas": role.pod_count,
        "minReplicas": role.pod_count,
        "maxReplicas": role.pod_count,
        "rayStartParams": {
            "num-gpus": str(role.gpu_count),
            "node-manager-port": str(pods.RAYLET_PORT),
            **_log_monitor(group),
            **_for_host_network(group, role.template),
            # Ray then puts every task that needs a CPU on the CPU pods.
            **({"num-cpus": "0"} if group.spec.cpu_pods else {}),
        },
        "template": template,
    }


def _cpu_group(
    group: CollectiveGroup, cpu_pods: CpuPods, template: dict[str, Any]
) -> dict[str, Any]:
    """These pods keep Ray's log monitor, which takes the tasks' output to their driver."""
    return {
        "groupName": CPU_GROUP,
        **dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), cpu_pods.replicas),
        "rayStartParams": {
            "num-gpus": "0",
            "node-manager-port": str(pods.RAYLET_PORT),
            **_for_host_network(group, cpu_pods.template),
        },
        "template": template,
    }
