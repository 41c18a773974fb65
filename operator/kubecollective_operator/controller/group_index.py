"""The names, phases and progress of all groups, from the watch.

Every replica keeps this index, so that a new leader can queue all groups at once.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from kubecollective_operator.controller.workqueue import GroupKey
from kubecollective_operator.model.observation import Json, find_condition
from kubecollective_operator.telemetry import metrics

_PHASES = (
    *("Pending", "Provisioning", "Initializing", "Ready", "Recovering"),
    *("Suspended", "Succeeded", "Failed", "Terminating"),
)


class _GroupSummary(NamedTuple):
    phase: str
    stalled: bool
    #: The values of `metrics.TRAINING` that it has.
    training: Mapping[str, float]


class GroupIndex:
    def __init__(self) -> None:
        self._entries: dict[GroupKey, _GroupSummary] = {}

    def unready_first(self) -> list[GroupKey]:
        """Return all groups, with those that are not Ready first."""
        return sorted(self._entries, key=lambda key: self._entries[key].phase == "Ready")

    def update(self, key: GroupKey, group: Json) -> None:
        phase = group.get("status", {}).get("phase", "Pending")
        stalled = phase != "Failed" and find_condition(group, "Stalled", "True") is not None
        self._entries[key] = _GroupSummary(phase, stalled, _training(group.get("status", {})))

    def remove(self, key: GroupKey) -> None:
        self._entries.pop(key, None)

    def publish_metrics(self, leading: bool) -> None:
        """Set the group gauges. A follower sets zeros, so that a sum over the replicas is right."""
        entries = list(self._entries.values()) if leading else []
        counts = Counter(entry.phase for entry in entries)
        for phase in _PHASES:
            metrics.GROUPS.labels(phase).set(counts[phase])
        metrics.STALLED.set(sum(entry.stalled for entry in entries))
        for gauge in metrics.TRAINING.values():
            gauge.clear()
        for key, entry in self._entries.items() if leading else ():
            for name, value in entry.training.items():
                metrics.TRAINING[name].labels(*key).set(value)


def _training(status: Json) -> dict[str, float]:
    """A group that has finished or is suspended has no series."""
    progress = status.get("progress")
    if not progress or status.get("completionTime") or status.get("phase") == "Suspended":
        return {}
    fields = {
        "step": ("step", 1),
        "step_seconds": ("stepSeconds", 1),
        "waiting_ratio": ("waitingPercent", 100),
        "memory_bytes": ("memory", 1),
        "gpu_memory_bytes": ("gpuMemory", 1),
        "goodput_ratio": ("goodputPercent", 100),
    }
    return {
        "straggler_slowdown_ratio": progress.get("straggler", {}).get("slowdownPercent", 0) / 100,
        "no_progress": "stall" in progress,
        **{name: progress[key] / unit for name, (key, unit) in fields.items() if key in progress},
    }
