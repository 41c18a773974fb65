"""The RayCluster of a group. It is created whole and never edited."""

from __future__ import annotations

from typing import Any

from kubecollective.api import CollectiveGroup, Role
from kubecollective_operator.manifests import names, pods
from kubecollective_operator.settings import Settings


def ray_cluster(group: CollectiveGroup, settings: Settings, secret: str) -> dict[str, Any]:
    metadata = names.child_metadata(group, names.cluster_name(group.metadata.name))
    metadata["annotations"] = {
        names.SPEC_HASH_ANNOTATION: names.spec_hash(group.spec),
        names.SECRET_ANNOTATION: secret,
    }
    # KubeRay puts `rayStartParams` into a shell command unquoted, so no user's text goes there.
    head = {
        "num-cpus": "0",
        "num-gpus": "0",
        "no-monitor": "true",
        "ray-client-server-port": "0",
        "include-dashboard": str(group.spec.head.dashboard).lower(),
        **_log_monitor(group),
    }
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayCluster",
        "metadata": metadata,
        "spec": {
            "headGroupSpec": {
                "rayStartParams": head,
                "template": pods.head_template(group, settings, secret),
            },
            "workerGroupSpecs": [
                _worker_group(group, role, settings, secret) for role in group.spec.workers
            ],
        },
    }


def _log_monitor(group: CollectiveGroup) -> dict[str, str]:
    """Only Ray jobs need this process. The agent carries the ranks' output."""
    # KubeRay would take "false" for a switch, and drop it.
    return {} if group.spec.head.dashboard else {"include-log-monitor": "0"}


def _worker_group(
    group: CollectiveGroup, role: Role, settings: Settings, secret: str
) -> dict[str, Any]:
    return {
        "groupName": role.role,
        "replicas": role.replicas,
        "minReplicas": role.replicas,
        "maxReplicas": role.replicas,
        "rayStartParams": {
            "num-gpus": str(role.gpu_count),
            "node-manager-port": str(pods.RAYLET_PORT),
            **_log_monitor(group),
        },
        "template": pods.worker_template(group, role, settings, secret),
    }
