"""Every decision of the operator: from an `Observation` to a new status and a list of actions.

Nothing in this package does I/O.
"""

from __future__ import annotations

from dataclasses import replace

from kubecollective_operator.model import names
from kubecollective_operator.model.observation import Observation
from kubecollective_operator.plan import (
    budget,
    conditions,
    cpu_pods,
    deadline,
    head_failures,
    history,
    lifecycle,
    packages,
    progress,
    recovery,
    refusals,
    repair,
    runs,
    saving_logs,
    suspension,
    teardown,
)
from kubecollective_operator.plan.actions import AddFinalizer, ApplyScale, Plan
from kubecollective_operator.plan.running import keep_running


def plan(observed: Observation) -> Plan:
    metadata = observed.group.metadata
    if names.FINALIZER not in metadata.finalizers:
        return Plan(observed.group.status, () if metadata.deletion_timestamp else (AddFinalizer(),))
    if (replicas := observed.group.spec.replicas) and not metadata.deletion_timestamp:
        return Plan(observed.group.status, (ApplyScale(replicas),))
    planned = deadline.requeue_by(observed, repair.add_to(observed, _plan(observed)))
    status = history.complete(observed, progress.without_stale_findings(planned.status))
    status = runs.complete(observed, status)
    status = cpu_pods.update_status(observed, status)
    status = packages.with_condition(observed, status)
    status = conditions.set_observed_generation(status, metadata.generation)
    return saving_logs.add_to(observed, replace(planned, status=status))


def _plan(observed: Observation) -> Plan:
    status = saving_logs.record_saved(
        observed, recovery.apply_report(observed, observed.group.status)
    )
    if observed.group.metadata.deletion_timestamp:
        return teardown.for_deletion(observed, status)
    if status.spec_hash != names.spec_hash(observed.group.spec):
        if lifecycle.has_children(observed):
            return teardown.for_replacement(observed, status)
        status = lifecycle.initial_status(observed, status)
    if status.completion_time:
        return teardown.after_finishing(observed, status)
    if cause := suspension.cause(observed, status):
        return suspension.suspend(observed, status, cause)
    status = conditions.without(status, conditions.SUSPENDED)
    status = deadline.enforce(observed, budget.count_evictions(observed, status))
    if not status.completion_time and (failure := head_failures.deleted_cluster(observed, status)):
        status = head_failures.record(observed, status, failure)
    if status.completion_time:
        return teardown.after_finishing(observed, status)
    stale = conditions.tearing_down(status) or lifecycle.has_stale_children(observed)
    if stale and lifecycle.has_children(observed):
        return teardown.for_replacement(observed, status)
    status = conditions.without(status, conditions.TORN_DOWN)
    if suspension.is_queued(observed):
        return suspension.wait_in_queue(observed, status)
    if failure := head_failures.lost_head(observed, status):
        status = head_failures.record(observed, status, failure)
        if status.completion_time:
            return teardown.after_finishing(observed, status)
        if lifecycle.has_children(observed):
            return teardown.for_replacement(observed, status)
    if not lifecycle.owns_cluster(observed):
        if cause := refusals.cause(observed.group.spec):
            status = conditions.fail(status, cause, observed.now, observed.group.spec.is_job)
            return teardown.after_finishing(observed, status)
        return lifecycle.provision(observed, status)
    return keep_running(observed, suspension.mark_admitted(observed, status))
