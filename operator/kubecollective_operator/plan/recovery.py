"""The restart budget, the latest failure, and the faults that a coordinator cannot heal: its own.

The budget lives in the status, so it outlives both the operator and the head.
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

#: How long a coordinator may be out of reach before the cluster is replaced.
SILENT_HEAD_SECONDS = 90
#: The clocks of two nodes, and Kubernetes' whole seconds, may differ by so much.
_SKEW_SECONDS = 5


@dataclass(frozen=True)
class Loss:
    failure: Failure
    charge: bool = True


def absorb_report(seen: Observation, status: GroupStatus) -> GroupStatus:
    """Count what the coordinator has done since the status was last written."""
    report, known = seen.contact.report, status.coordinator
    if report and known and report.instance == known.instance:
        status = conditions.update(
            status,
            epoch=max(status.epoch, min(report.epoch, known.epoch_limit)),
            restarts=status.restarts + max(0, report.charged - known.charged),
            coordinator=known.model_copy(update={"charged": max(report.charged, known.charged)}),
        )
        failure, preempted = report.last_failure, seen.cluster and seen.cluster.suspended
        if failure and not preempted and not _is_same(status.last_failure, failure):
            status = conditions.update(status, last_failure=_failure(failure))
    if status.last_failure:
        status = conditions.update(status, last_failure=_explained(seen, status.last_failure))
    return status


def lost_head(seen: Observation, status: GroupStatus) -> Loss | None:
    """Ray cannot outlive its head, so each of these needs a new cluster."""
    head, known = seen.head, status.coordinator
    if known and known.pod and (head is None or head.name != known.pod):
        message = f"The head pod {known.pod} was removed."
        failure = _now(seen, Failure(reason="HeadLost", message=message, pod=known.pod))
        return Loss(_explained(seen, failure), charge=False)
    if head is None:
        return None
    crash = head.container(names.HEAD_CONTAINER).crash
    if crash and not pod_problems.cannot_start(crash):
        what = f"Ray {pod_problems.describe(crash)}"
        return _loss(seen, head, "HeadCrashed", what, names.HEAD_CONTAINER)
    if seen.on_dead_node(head):
        return _loss(seen, head, "NodeLost", "its node is not ready")
    contact = seen.contact
    if known and known.pod and contact.error and seen.now - contact.since > SILENT_HEAD_SECONDS:
        return _loss(seen, head, "HeadLost", f"the coordinator does not answer: {contact.error}")
    return None


def lost_coordinator(seen: Observation, status: GroupStatus) -> Loss | None:
    """Its container was restarted. The ranks died with it, but the pods can be used again."""
    head, report, known = seen.head, seen.contact.report, status.coordinator
    if head and report and known and known.instance not in ("", report.instance):
        what = "the coordinator was restarted, and every rank with it"
        return _loss(seen, head, "CoordinatorRestarted", what, names.COORDINATOR_CONTAINER)
    return None


def record(seen: Observation, status: GroupStatus, loss: Loss) -> GroupStatus:
    status = conditions.update(lifecycle.without_coordinator(status), last_failure=loss.failure)
    if loss.charge and status.restarts >= seen.group.spec.recovery.max_restarts:
        return fail(seen, status)
    cause = Cause(loss.failure.reason, loss.failure.message)
    status = conditions.update(status, restarts=status.restarts + loss.charge)
    status = conditions.steps_undone(status, cause, seen.now)
    return lifecycle.unready(seen, status, cause, "Provisioning")


def fail(seen: Observation, status: GroupStatus) -> GroupStatus:
    failure, recovery = status.last_failure or Failure(), seen.group.spec.recovery
    if failure.exit_code in recovery.fail_on_exit_codes:
        cause = Cause("FatalExitCode", f"{failure.message}, which is in failOnExitCodes.")
    else:
        spent = f"The budget of {recovery.max_restarts} restarts is spent"
        cause = Cause("RestartsExhausted", f"{spent}. {failure.reason}: {failure.message}")
    status = conditions.not_ready(status, cause, seen.now, stalled=True)
    if seen.group.spec.is_job:
        status = conditions.put(status, conditions.SUCCEEDED, False, cause, seen.now)
    return conditions.update(
        status, phase="Failed", ready_ranks=0, completion_time=timestamp(seen.now)
    )


def forgiven_at(seen: Observation, status: GroupStatus) -> float | None:
    """When a ready, warm group gets its budget back."""
    spec = seen.group.spec
    if not status.restarts or spec.is_job:
        return None
    failed = seconds(status.last_failure.time) if status.last_failure else 0.0
    healthy_since = max(failed, conditions.since(status, conditions.READY))
    return healthy_since + spec.recovery.healthy_after_seconds


def _is_same(known: Failure | None, reported: protocol.FailureReport) -> bool:
    return known is not None and known.time == timestamp(reported.time, "milliseconds")


def _failure(reported: protocol.FailureReport) -> Failure:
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


def _explained(seen: Observation, failure: Failure) -> Failure:
    """Add what only Kubernetes knows about a pod that went away."""
    if failure.reason not in ("PodDeleted", "PodLost", "HeadLost"):
        return failure
    if disruption := seen.disruptions.get(failure.pod or ""):
        message = f"{failure.message.rstrip('.')}: {disruption.message}"[:MAX_MESSAGE]
        return failure.model_copy(update={"reason": disruption.reason, "message": message})
    pod = next((pod for pod in seen.pods if pod.name == failure.pod), None)
    crash = pod.container(names.WORKER_CONTAINER).crash if pod else None
    if failure.reason == "PodLost" and crash and crash.time > seconds(failure.time) - _SKEW_SECONDS:
        return failure.model_copy(
            update={
                "reason": "OOMKilled" if crash.reason == "OOMKilled" else "ContainerCrashed",
                "message": f"{failure.message} with {crash.exit_code} ({crash.reason})",
                "exit_code": crash.exit_code,
                "log_tail": crash.message[-MAX_LOG_TAIL:] or failure.log_tail,
            }
        )
    return failure


def _loss(
    seen: Observation, head: ObservedPod, reason: str, what: str, container: str = ""
) -> Loss:
    crash = head.container(container).crash
    failure = Failure(
        reason=reason,
        message=f"Head pod {head.name} on node {head.node}: {what}."[:MAX_MESSAGE],
        pod=head.name,
        node=head.node,
        log_tail=crash.message[-MAX_LOG_TAIL:] if crash else "",
    )
    return Loss(_now(seen, failure))


def _now(seen: Observation, failure: Failure) -> Failure:
    return failure.model_copy(update={"time": timestamp(seen.now, "milliseconds")})
