"""The restart budget: what the operator itself counts toward `maxRestarts`, and the count's reset.

The count is kept in the status, so it survives the loss of the operator and of the head.
"""

from __future__ import annotations

from kubecollective.api import Failure, GroupStatus
from kubecollective_operator.model.observation import (
    Cause,
    Observation,
    ObservedPod,
    StorageEviction,
)
from kubecollective_operator.model.timestamps import seconds, timestamp
from kubecollective_operator.plan import conditions, contact, placement
from kubecollective_worker.contracts.protocol import MAX_MESSAGE, WRONG_LAUNCHER, Step

#: KubeRay may replace an evicted pod so long before the operator has counted the eviction.
_COUNTING_SECONDS = 10


def count(observed: Observation, status: GroupStatus) -> GroupStatus:
    """Count the last failure as a restart, or fail the group if it has none left."""
    if status.restarts >= observed.group.spec.recovery.max_restarts:
        return mark_failed(observed, status)
    return conditions.update(status, restarts=status.restarts + 1)


def mark_failed(observed: Observation, status: GroupStatus) -> GroupStatus:
    """Set the phase Failed, for a failure that is final or because `maxRestarts` is used up."""
    failure, recovery = status.last_failure or Failure(), observed.group.spec.recovery
    if failure.reason == WRONG_LAUNCHER:
        cause = Cause(failure.reason, failure.message)
    elif failure.exit_code in recovery.fail_on_exit_codes:
        cause = Cause("FatalExitCode", f"{failure.message}, which is in failOnExitCodes.")
    else:
        used_up = f"No restart is left: recovery.maxRestarts is {recovery.max_restarts}"
        cause = Cause("RestartsExhausted", f"{used_up}. {failure.reason}: {failure.message}")
    return conditions.fail(status, cause, observed.now, observed.group.spec.is_job)


def count_evictions(observed: Observation, status: GroupStatus) -> GroupStatus:
    """Count the eviction of a worker pod that exceeded its own storage limit.

    To the coordinator that is a deletion like any other. Once counted, it is the last failure, so
    neither it nor the pods that were evicted with it are counted again.
    """
    for eviction in observed.disruptions.values():
        if isinstance(eviction, StorageEviction) and _is_uncounted(observed, status, eviction):
            pod = eviction.pod
            failure = Failure(
                role=pod.role,
                pod=pod.name,
                node=pod.node,
                reason=eviction.reason,
                message=f"Pod {pod.name} on node {pod.node}: {eviction.message}"[:MAX_MESSAGE],
                log_tail=known.log_tail if (known := _failure_of(status, eviction)) else "",
                time=known.time if known else timestamp(observed.now, "milliseconds"),
            )
            return count(observed, conditions.update(status, last_failure=failure))
    return status


def reset_time(observed: Observation, status: GroupStatus) -> float | None:
    """Return when a Ready group's restart count is reset to 0, or None if it is not."""
    spec = observed.group.spec
    recovery = spec.recovery
    after = recovery.reset_restarts_after_seconds if spec.is_job else recovery.healthy_after_seconds
    if not status.restarts or after is None:
        return None
    failed = seconds(status.last_failure.time) if status.last_failure else 0.0
    return max(failed, conditions.last_transition(status, conditions.READY)) + after


def _is_uncounted(observed: Observation, status: GroupStatus, eviction: StorageEviction) -> bool:
    pod, cluster = eviction.pod, observed.cluster
    if not pod.role or cluster is None or pod.cluster_uid != cluster.uid:
        return False
    if known := _failure_of(status, eviction):
        return known.reason == "PodDeleted"
    # A pod that is evicted before its role starts breaks no epoch, so no coordinator reports it.
    if contact.is_pending(observed, status) or contact.is_lost(observed, status):
        return False
    report = placement.report_of(observed, pod.role)
    return (report is None or report.step is Step.WAITING) and _is_newer(observed, status, pod)


def _is_newer(observed: Observation, status: GroupStatus, pod: ObservedPod) -> bool:
    """Whether the pod was made after the last failure, and so is not one that failed with it."""
    failure = status.last_failure
    if failure is None:
        return True
    failed, last = seconds(failure.time), observed.disruptions.get(failure.pod or "")
    if isinstance(last, StorageEviction):
        # Only a pod that is younger than the last, or two would be counted in turn for ever.
        failed = max(last.pod.created, failed - _COUNTING_SECONDS)
    return pod.created > failed


def _failure_of(status: GroupStatus, eviction: StorageEviction) -> Failure | None:
    failure = status.last_failure
    return failure if failure and failure.pod == eviction.pod.name else None
