"""The operator's Prometheus metrics. Only those of a running training have its group's name."""

from __future__ import annotations

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

disable_created_metrics()  # type: ignore[no-untyped-call]

_WAIT_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 60, 120, 300, 600, 1800, 3600)
#: The reasons for which a group recovers. Any other is counted too, but Prometheus sees an increase
#: only from its second time on.
KNOWN_REASONS = (
    *("ActorFailed", "AgentLost", "ClusterDeleted", "ContainerCrashed", "CoordinatorRestarted"),
    *("DeviceFailed", "Evicted", "ExitedEarly", "Hang", "HeadCrashed", "HeadLost", "NoFailure"),
    *("NoProgress", "NodeLost", "NonZeroExit", "OOMKilled", "PodDeleted", "PodLost"),
    *("PodUnreachable", "Preempted", "RankCrashed", "RankDied", "RankStopped", "SizeMismatch"),
)
#: A failure's reason comes from a coordinator, which could send any number of different ones.
_MAX_REASONS = len(KNOWN_REASONS) + 40

GROUPS = Gauge("kubecollective_groups", "Groups, by phase. Only the leader counts.", ["phase"])
STALLED = Gauge("kubecollective_groups_stalled", "Groups that are stalled, and have not failed.")
TIME_TO_READY = Histogram(
    "kubecollective_time_to_ready_seconds",
    "From the start of a new, changed or resumed group until it was Ready.",
    buckets=_WAIT_BUCKETS,
)
_RECOVERY = Histogram(
    "kubecollective_recovery_seconds",
    "From a failure until its group was Ready again.",
    ["reason"],
    buckets=_WAIT_BUCKETS,
)
RECONCILE_SECONDS = Histogram("kubecollective_reconcile_seconds", "How long a reconcile took.")
RECONCILE_ERRORS = Counter(
    "kubecollective_reconcile_errors", "Reconciles that ended in an error.", ["cause"]
)
QUEUE_DEPTH = Gauge("kubecollective_queue_depth", "Groups that wait for a reconcile.")
API_REQUESTS = Counter(
    "kubecollective_api_requests", "API server requests, by status code.", ["method", "code"]
)
#: By the name that follows `kubecollective_group_`.
TRAINING = {
    name: Gauge(f"kubecollective_group_{name}", meaning, ["group_namespace", "group"])
    for name, meaning in {
        "step": "The training's steps that are done.",
        "step_seconds": "The median time of its latest steps.",
        "waiting_ratio": "The share of a step in which the usual rank waits for a slower one.",
        "memory_bytes": "The resident memory of the rank that has the most.",
        "gpu_memory_bytes": "The GPU memory of the rank that has reserved the most.",
        "goodput_ratio": "The share of a job's time that went into steps that were kept.",
        "straggler_slowdown_ratio": "How much longer its straggler makes a step. 0 without one.",
        "no_progress": "1 while no rank ends a step or begins a collective.",
    }.items()
}
LEADER = Gauge("kubecollective_leader", "1 on the leader, and 0 on the other replicas.")

# Start each series at 0: Prometheus sees no increase in one that first appears at 1.
for _cause in ("ApiError", "NotLeader", "Unavailable", "Unexpected"):
    RECONCILE_ERRORS.labels(_cause)
for _reason in KNOWN_REASONS:
    _RECOVERY.labels(_reason)

_reasons = set(KNOWN_REASONS)


def observe_recovery(reason: str, seconds: float) -> None:
    if len(_reasons) < _MAX_REASONS:
        _reasons.add(reason)
    _RECOVERY.labels(reason if reason in _reasons else "Other").observe(seconds)
