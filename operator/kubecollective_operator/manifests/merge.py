"""Merges a user's pod template over ours, as a strategic merge patch would."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_MERGE_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "volumeMounts": "mountPath",
    "ports": "containerPort",
}
#: Each of these holds exactly one of several alternatives, so a mix of two would be invalid.
_UNIONS = {"env", "volumes", "volumeMounts", "seccompProfile"}
_PROBE_HANDLERS = {"exec", "grpc", "httpGet", "tcpSocket"}


def merge(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    """Maps merge, named entries merge by name, and any other value of theirs replaces ours.

    Tolerations add up, unlike in a patch: nobody who adds one means to drop the one for GPUs.
    """
    merged = dict(ours)
    for field, value in theirs.items():
        base = ours.get(field)
        if isinstance(base, list) and field in _MERGE_KEYS:
            merged[field] = _merge_entries(field, base, value)
        elif isinstance(base, list) and field == "tolerations":
            merged[field] = base + [toleration for toleration in value if toleration not in base]
        elif isinstance(base, dict) and not _is_whole(field, value):
            merged[field] = merge(base, value)
        else:
            merged[field] = value
    return merged


def _is_whole(field: str, value: Mapping[str, Any]) -> bool:
    return field in _UNIONS or (field.endswith("Probe") and bool(_PROBE_HANDLERS & value.keys()))


def _merge_entries(
    field: str, ours: list[dict[str, Any]], theirs: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    key = _MERGE_KEYS[field]
    own = {entry[key]: entry for entry in ours}
    given = {entry.get(key): entry for entry in theirs}
    if field in _UNIONS:
        # Theirs keep their order, because a variable can only refer to those before it.
        return [entry for name, entry in own.items() if name not in given] + theirs
    # Ours keep their places, because KubeRay takes the first container for Ray.
    return [merge(entry, given.get(name, {})) for name, entry in own.items()] + [
        entry for entry in theirs if entry.get(key) not in own
    ]
