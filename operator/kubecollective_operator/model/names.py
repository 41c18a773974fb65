"""The names, labels and annotations of the objects that the operator creates, and the spec hash."""

from __future__ import annotations

import hashlib
import json
import re
from typing import Any

from kubecollective.api import API_VERSION, GROUP, GROUP_LABEL, KIND, CollectiveGroup, GroupSpec

FINALIZER = f"{GROUP}/teardown"
UID_LABEL = f"{GROUP}/group-uid"
#: On a deleted pod that a finalizer keeps, and that no longer counts as one of its group's.
RELEASED_LABEL = f"{GROUP}/released"
SPEC_HASH_ANNOTATION = f"{GROUP}/spec-hash"
#: On a RayCluster whose coordinator can choose a role's members. An earlier release's cannot.
MEMBERSHIP_ANNOTATION = f"{GROUP}/membership"
AVOIDED_ANNOTATION = f"{GROUP}/avoided-nodes"
SECRET_ANNOTATION = f"{GROUP}/token-secret"

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"

WORKER_CONTAINER = "worker"
HEAD_CONTAINER = "ray-head"
COORDINATOR_CONTAINER = "coordinator"
INJECT_CONTAINER = "inject-runtime"
#: The init container that KubeRay adds to each worker pod. It ends once the head answers.
WAIT_CONTAINER = "wait-gcs-ready"

#: KubeRay drops the start of a longer name in the head's Service name, so two could collide.
_MAX_CLUSTER_NAME_LENGTH = 41
#: Spec fields that a running group applies without new pods, so the spec hash leaves them out.
_IN_PLACE_FIELDS = (
    "packages",
    "recovery",
    "timeouts",
    "suspend",
    "idle_suspend_seconds",
    "release_after_finished_seconds",
)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def spec_hash(spec: GroupSpec) -> str:
    """Hash the spec fields whose change replaces the group's pods.

    Defaults are left out, so a field that a later release adds changes no group's hash.
    """
    hashed = spec.model_dump(mode="json", exclude_defaults=True, exclude=set(_IN_PLACE_FIELDS))
    if snapshots := spec.recovery.snapshots:  # It is in the pods' requests.
        hashed["snapshot_memory"] = snapshots.memory_bytes
    hashed.get("cpu_pods", {}).pop("replicas", None)  # They are resized in place.
    for role in hashed["workers"]:
        role.pop("spares", None)
        if "min_replicas" in role:
            role["min_replicas"] = True
            role.pop("replica_step", None)
        if "min_replicas" in role or (len(spec.workers) > 1 and not spec.is_job):
            role.pop("replicas", None)  # Such a role is resized in place.
    return digest(hashed)


def cluster_name(group_name: str) -> str:
    """Return the RayCluster's name: the group's own if KubeRay accepts it, or else a derived
    one."""
    if len(group_name) <= _MAX_CLUSTER_NAME_LENGTH and re.fullmatch(r"[a-z][-a-z0-9]*", group_name):
        return group_name
    return f"cg-{group_name.replace('.', '-')[:29]}-{digest(group_name)[:8]}"


def head_service(group: CollectiveGroup) -> str:
    """Return the DNS name of the Service that KubeRay makes for the head."""
    return f"{cluster_name(group.metadata.name)}-head-svc.{group.metadata.namespace}.svc"


def network_policy_name(group: CollectiveGroup) -> str:
    return f"{cluster_name(group.metadata.name)}-{group.metadata.uid[:8]}"


def secret_name(group_name: str, token: str) -> str:
    """Return the name of the token's Secret, which includes a hash of the token.

    The operator may not read Secrets. If one with this name exists, it holds the right token.
    """
    return f"{cluster_name(group_name)}-token-{digest(token)[:10]}"


def log_secret_name(group: CollectiveGroup, epoch: int) -> str:
    return f"{cluster_name(group.metadata.name)}-log-{group.metadata.uid[:8]}-{epoch}"


def labels(group: CollectiveGroup) -> dict[str, str]:
    return {GROUP_LABEL: group.metadata.name, UID_LABEL: group.metadata.uid}


def child_metadata(group: CollectiveGroup, name: str) -> dict[str, Any]:
    """Return the metadata of an object that the group owns."""
    owner = {
        "apiVersion": API_VERSION,
        "kind": KIND,
        "name": group.metadata.name,
        "uid": group.metadata.uid,
        "controller": True,
        "blockOwnerDeletion": True,
    }
    return {
        "name": name,
        "namespace": group.metadata.namespace,
        "labels": labels(group),
        "ownerReferences": [owner],
    }
