"""The Kubernetes Event object for a group. `plan/events.py` decides which Events to emit."""

from __future__ import annotations

from typing import Any

from kubecollective.api import API_VERSION, KIND, CollectiveGroup
from kubecollective_operator.model.timestamps import timestamp

_MAX_MESSAGE_LENGTH = 1024


def event(
    group: CollectiveGroup, reason: str, message: str, warning: bool, now: float
) -> dict[str, Any]:
    metadata = group.metadata
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": f"{metadata.name}-", "namespace": metadata.namespace},
        "involvedObject": {
            "apiVersion": API_VERSION,
            "kind": KIND,
            "name": metadata.name,
            "namespace": metadata.namespace,
            "uid": metadata.uid,
        },
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": message[:_MAX_MESSAGE_LENGTH],
        "source": {"component": "kubecollective"},
        "firstTimestamp": timestamp(now),
        "lastTimestamp": timestamp(now),
        "count": 1,
    }
