"""Which groups there are, as the watch tells it. Every replica keeps this, ready to take over."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from kubecollective_operator.controller.workqueue import Key
from kubecollective_operator.model.observation import Json, condition
from kubecollective_operator.telemetry import metrics

_PHASES = (
    *("Pending", "Provisioning", "Initializing", "Ready", "Recovering"),
    *("Suspended", "Succeeded", "Failed", "Terminating"),
)


class _Entry(NamedTuple):
    phase: str
    stalled: bool


class GroupIndex:
    def __init__(self) -> None:
        self._entries: dict[Key, _Entry] = {}

    def groups(self) -> list[Key]:
        """Those that are not ready come first."""
        return sorted(self._entries, key=lambda key: self._entries[key].phase == "Ready")

    def note(self, key: Key, group: Json) -> None:
        phase = group.get("status", {}).get("phase", "Pending")
        stalled = phase != "Failed" and condition(group, "Stalled", "True") is not None
        self._entries[key] = _Entry(phase, stalled)

    def forget(self, key: Key) -> None:
        self._entries.pop(key, None)

    def publish(self, leading: bool) -> None:
        """The others publish zeros, so that a sum over the replicas is right."""
        entries = list(self._entries.values()) if leading else []
        counts = Counter(entry.phase for entry in entries)
        for phase in _PHASES:
            metrics.GROUPS.labels(phase).set(counts[phase])
        metrics.STALLED.set(sum(entry.stalled for entry in entries))
