"""The names and labels by which the operator knows its own objects."""

from __future__ import annotations

import hashlib
import json
import re
from typing import Any

from kubecollective.api import API_VERSION, GROUP, GROUP_LABEL, KIND, CollectiveGroup, GroupSpec

FINALIZER = f"{GROUP}/teardown"
UID_LABEL = f"{GROUP}/group-uid"
SPEC_HASH_ANNOTATION = f"{GROUP}/spec-hash"
SECRET_ANNOTATION = f"{GROUP}/token-secret"

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"

WORKER_CONTAINER = "worker"
HEAD_CONTAINER = "ray-head"
COORDINATOR_CONTAINER = "coordinator"

#: KubeRay cuts the front off a longer name to name the head's Service, so two could collide.
_LONGEST_CLUSTER_NAME = 41
#: These say how to look after the pods, not what they are. A running group takes them in place.
_POLICY = (
    "recovery",
    "timeouts",
    "suspend",
    "idle_suspend_seconds",
    "release_after_finished_seconds",
)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def spec_hash(spec: GroupSpec) -> str:
    """Defaults are left out, so a field that a later release adds changes no group's hash."""
    shape = spec.model_dump(mode="json", exclude_defaults=True, exclude=set(_POLICY))
    if len(spec.workers) > 1 and not spec.is_job:  # Such a group's roles are resized in place.
        for role in shape["workers"]:
            role.pop("replicas", None)
    return digest(shape)


def cluster_name(group_name: str) -> str:
    """The group's own name if KubeRay can take it, and otherwise one derived from it."""
    if len(group_name) <= _LONGEST_CLUSTER_NAME and re.fullmatch(r"[a-z][-a-z0-9]*", group_name):
        return group_name
    return f"cg-{group_name.replace('.', '-')[:29]}-{digest(group_name)[:8]}"


def secret_name(group_name: str, token: str) -> str:
    """The operator cannot read Secrets. With this name, that one exists proves what it holds."""
    return f"{cluster_name(group_name)}-token-{digest(token)[:10]}"


def labels(group: CollectiveGroup) -> dict[str, str]:
    return {GROUP_LABEL: group.metadata.name, UID_LABEL: group.metadata.uid}


def child_metadata(group: CollectiveGroup, name: str) -> dict[str, Any]:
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
