"""Copies the coordinator's epochs, restarts, failures and training into the status."""

from __future__ import annotations

import re

from kubecollective.api import Failure, GroupStatus
from kubecollective.api.rules import DOMAIN
from kubecollective_operator.model.observation import Observation, StorageEviction
from kubecollective_operator.model.timestamps import seconds, timestamp
from kubecollective_operator.plan import conditions, crashes, history, lifecycle, packages, progress
from kubecollective_worker.contracts import protocol
from kubecollective_worker.contracts.protocol import MAX_LOG_TAIL, MAX_MESSAGE
from kubecollective_worker.contracts.text import plain


def apply_report(observed: Observation, status: GroupStatus) -> GroupStatus:
    report, recorded = observed.connection.report, status.coordinator
    if report and recorded and report.instance == recorded.instance:
        counts = {
            "charged": max(report.charged, recorded.charged),
            "recoveries": max([recorded.recoveries, *(r.number for r in report.recoveries)]),
        }
        status = conditions.update(
            status,
            epoch=max(status.epoch, min(report.epoch, recorded.epoch_limit)),
            restarts=status.restarts + counts["charged"] - recorded.charged,
            coordinator=recorded.model_copy(update=counts),
        )
        failure = report.last_failure
        if failure and not _is_losing_all_pods(observed) and _is_new(failure, status.last_failure):
            new = crashes.with_memory_limit(observed, _to_status(failure))
            status = conditions.update(status, last_failure=new)
            status = history.with_failures(status, _missed_failures(status, report))
        status = progress.apply_report(
            observed, history.apply_report(observed, status, report), report
        )
        status = packages.apply_report(observed, status, report)
    if status.last_failure:
        status = conditions.update(
            status, last_failure=with_kubernetes_cause(observed, status.last_failure)
        )
    return conditions.update(status, avoided_nodes=_avoided_nodes(observed, status) or None)


def _avoided_nodes(observed: Observation, status: GroupStatus) -> list[str]:
    if not observed.group.spec.recovery.avoid_node_after_failures:
        return []
    report = observed.connection.report
    # A report is untrusted, and its names go into the pods' affinity.
    found = (node for node in (report.avoided_nodes if report else ()) if len(node) <= 253)
    nodes = [*(status.avoided_nodes or ()), *(n for n in found if re.fullmatch(DOMAIN, n))]
    return list(dict.fromkeys(nodes))[: protocol.MAX_AVOIDED_NODES]


def _missed_failures(status: GroupStatus, report: protocol.Report) -> list[Failure]:
    """The failures that another followed before the operator saw them, as while it was down."""
    known = {failure.time for failure in status.failures}
    return [failure for failure in map(_to_status, report.failures) if failure.time not in known]


def _is_losing_all_pods(observed: Observation) -> bool:
    """Whether the RayCluster is deleted or preempted, which a coordinator blames on one pod."""
    preempted = observed.cluster is not None and observed.cluster.suspended
    return preempted or not lifecycle.has_live_cluster(observed)


def _is_new(reported: protocol.FailureReport, recorded: Failure | None) -> bool:
    if recorded is None:
        return True
    # The operator may have recorded a later eviction, of which the coordinator knows nothing.
    superseded = recorded.reason == "Evicted" and reported.time < seconds(recorded.time)
    return recorded.time != timestamp(reported.time, "milliseconds") and not superseded


def _to_status(reported: protocol.FailureReport) -> Failure:
    return Failure(
        role=reported.role[:63] or None,
        rank=reported.rank,
        pod=reported.pod[:253] or None,
        node=reported.node[:253] or None,
        reason=reported.reason,
        message=plain(reported.message)[:MAX_MESSAGE],
        log_tail=plain(reported.log_tail)[-MAX_LOG_TAIL:],
        exit_code=reported.exit_code,
        time=timestamp(reported.time, "milliseconds"),
    )


def with_kubernetes_cause(observed: Observation, failure: Failure) -> Failure:
    """Add to the failure of a lost pod what only Kubernetes knows: an eviction or a crash."""
    lost = failure.reason in ("PodDeleted", "PodLost", "HeadLost")
    if lost and (disruption := observed.disruptions.get(failure.pod or "")):
        if isinstance(disruption, StorageEviction) and failure.reason == "PodDeleted":
            return failure  # `budget.count_evictions` counts it, and explains it.
        message = f"{failure.message.rstrip('.')}: {disruption.message}"[:MAX_MESSAGE]
        return failure.model_copy(update={"reason": disruption.reason, "message": message})
    return crashes.explain(observed, failure)
