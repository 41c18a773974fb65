"""Counts restarts, records the last failure, and detects failures of the head pod.

The coordinator recovers from failures of ranks and worker pods, but cannot recover from its own.
The restart count is kept in the status, so it survives the loss of the operator and of the head.
"""

from __future__ import annotations

from dataclasses import dataclass

from kubecollective.api import Failure, GroupStatus
from kubecollective_operator.model import names
from kubecollective_operator.model.observation import Cause, Observation, ObservedPod
from kubecollective_operator.model.timestamps import seconds, timestamp
from kubecollective_operator.plan import conditions, lifecycle, pod_problems
from kubecollective_worker.contracts import protocol
from kubecollective_worker.contracts.protocol import MAX_LOG_TAIL, MAX_MESSAGE

#: How long a coordinator may be unreachable before the RayCluster is replaced.
UNREACHABLE_HEAD_SECONDS = 90
#: Allows for the clocks of two nodes, and for Kubernetes' timestamps in whole seconds.
_CLOCK_SKEW_SECONDS = 5


@dataclass(frozen=True)
class HeadFailure:
    """A failure of the head pod or of the coordinator in it."""

    failure: Failure
    #: Whether it counts toward `maxRestarts`.
    counted: bool = True


def apply_report(observed: Observation, status: GroupStatus) -> GroupStatus:
    """Copy new epochs, restarts and failures from the coordinator's report into the status."""
    report, recorded = observed.connection.report, status.coordinator
    if report and recorded and report.instance == recorded.instance:
        status = conditions.update(
            status,
            epoch=max(status.epoch, min(report.epoch, recorded.epoch_limit)),
            restarts=status.restarts + max(0, report.charged - recorded.charged),
            coordinator=recorded.model_copy(
                update={"charged": max(report.charged, recorded.charged)}
            ),
        )
        failure, preempted = report.last_failure, observed.cluster and observed.cluster.suspended
        if failure and not preempted and not _is_same(status.last_failure, failure):
            status = conditions.update(status, last_failure=_to_status(failure))
    if status.last_failure:
        status = conditions.update(
            status, last_failure=_with_kubernetes_cause(observed, status.last_failure)
        )
    return status


def lost_head(observed: Observation, status: GroupStatus) -> HeadFailure | None:
    """Detect a head pod that is gone, crashed or unreachable.

    Ray cannot survive the loss of its head, so each of these needs a new RayCluster.
    """
    head, recorded = observed.head, status.coordinator
    if recorded and recorded.pod and (head is None or head.name != recorded.pod):
        message = f"The head pod {recorded.pod} was removed."
        failure = _timestamped(
            observed, Failure(reason="HeadLost", message=message, pod=recorded.pod)
        )
        return HeadFailure(_with_kubernetes_cause(observed, failure), counted=False)
    if head is None:
        return None
    crash = head.container(names.HEAD_CONTAINER).crash
    if crash and not pod_problems.cannot_start(crash):
        what = f"Ray {pod_problems.describe_crash(crash)}"
        return _head_failure(observed, head, "HeadCrashed", what, names.HEAD_CONTAINER)
    if observed.on_dead_node(head):
        return _head_failure(observed, head, "NodeLost", "its node is not ready")
    connection = observed.connection
    timed_out = observed.now - connection.error_since > UNREACHABLE_HEAD_SECONDS
    if recorded and recorded.pod and connection.error and timed_out:
        what = f"the coordinator does not answer: {connection.error}"
        return _head_failure(observed, head, "HeadLost", what)
    return None


def lost_coordinator(observed: Observation, status: GroupStatus) -> HeadFailure | None:
    """Detect a restart of the coordinator's container. The ranks are lost, but not the pods."""
    head, report, recorded = observed.head, observed.connection.report, status.coordinator
    if head and report and recorded and recorded.instance not in ("", report.instance):
        what = "the coordinator was restarted, and every rank with it"
        return _head_failure(
            observed, head, "CoordinatorRestarted", what, names.COORDINATOR_CONTAINER
        )
    return None


def record_head_failure(
    observed: Observation, status: GroupStatus, head_failure: HeadFailure
) -> GroupStatus:
    """Record the failure in the status, and fail the group if it has no restarts left."""
    status = conditions.update(
        lifecycle.without_coordinator(status), last_failure=head_failure.failure
    )
    if head_failure.counted and status.restarts >= observed.group.spec.recovery.max_restarts:
        return mark_failed(observed, status)
    cause = Cause(head_failure.failure.reason, head_failure.failure.message)
    status = conditions.update(status, restarts=status.restarts + head_failure.counted)
    status = conditions.reset_steps(status, cause, observed.now)
    return lifecycle.mark_not_ready(observed, status, cause, "Provisioning")


def mark_failed(observed: Observation, status: GroupStatus) -> GroupStatus:
    """Set the phase Failed, for a fatal exit code or because `maxRestarts` is used up."""
    failure, recovery = status.last_failure or Failure(), observed.group.spec.recovery
    if failure.exit_code in recovery.fail_on_exit_codes:
        cause = Cause("FatalExitCode", f"{failure.message}, which is in failOnExitCodes.")
    else:
        used_up = f"No restart is left: recovery.maxRestarts is {recovery.max_restarts}"
        cause = Cause("RestartsExhausted", f"{used_up}. {failure.reason}: {failure.message}")
    status = conditions.not_ready(status, cause, observed.now, stalled=True)
    if observed.group.spec.is_job:
        status = conditions.put(status, conditions.SUCCEEDED, False, cause, observed.now)
    return conditions.update(
        status, phase="Failed", ready_ranks=0, completion_time=timestamp(observed.now)
    )


def restarts_reset_time(observed: Observation, status: GroupStatus) -> float | None:
    """Return when a Ready, warm group's restart count is reset to 0, or None if it is not."""
    spec = observed.group.spec
    if not status.restarts or spec.is_job:
        return None
    failed = seconds(status.last_failure.time) if status.last_failure else 0.0
    healthy_since = max(failed, conditions.last_transition(status, conditions.READY))
    return healthy_since + spec.recovery.healthy_after_seconds


def _is_same(recorded: Failure | None, reported: protocol.FailureReport) -> bool:
    return recorded is not None and recorded.time == timestamp(reported.time, "milliseconds")


def _to_status(reported: protocol.FailureReport) -> Failure:
    return Failure(
        role=reported.role[:63] or None,
        rank=reported.rank,
        pod=reported.pod[:253] or None,
        node=reported.node[:253] or None,
        reason=reported.reason,
        message=reported.message[:MAX_MESSAGE],
        log_tail=reported.log_tail[-MAX_LOG_TAIL:],
        exit_code=reported.exit_code,
        time=timestamp(reported.time, "milliseconds"),
    )


def _with_kubernetes_cause(observed: Observation, failure: Failure) -> Failure:
    """Add to the failure of a lost pod what only Kubernetes knows: an eviction or a crash."""
    if failure.reason not in ("PodDeleted", "PodLost", "HeadLost"):
        return failure
    if disruption := observed.disruptions.get(failure.pod or ""):
        message = f"{failure.message.rstrip('.')}: {disruption.message}"[:MAX_MESSAGE]
        return failure.model_copy(update={"reason": disruption.reason, "message": message})
    pod = next((pod for pod in observed.pods if pod.name == failure.pod), None)
    crash = pod.container(names.WORKER_CONTAINER).crash if pod else None
    if (
        failure.reason == "PodLost"
        and crash
        and crash.time > seconds(failure.time) - _CLOCK_SKEW_SECONDS
    ):
        return failure.model_copy(
            update={
                "reason": "OOMKilled" if crash.reason == "OOMKilled" else "ContainerCrashed",
                "message": f"{failure.message} with {crash.exit_code} ({crash.reason})",
                "exit_code": crash.exit_code,
                "log_tail": crash.message[-MAX_LOG_TAIL:] or failure.log_tail,
            }
        )
    return failure


def _head_failure(
    observed: Observation, head: ObservedPod, reason: str, what: str, container: str = ""
) -> HeadFailure:
    crash = head.container(container).crash
    failure = Failure(
        reason=reason,
        message=f"Head pod {head.name} on node {head.node}: {what}."[:MAX_MESSAGE],
        pod=head.name,
        node=head.node,
        log_tail=crash.message[-MAX_LOG_TAIL:] if crash else "",
    )
    return HeadFailure(_timestamped(observed, failure))


def _timestamped(observed: Observation, failure: Failure) -> Failure:
    return failure.model_copy(update={"time": timestamp(observed.now, "milliseconds")})
