"""From what is observed to a status and a list of actions. Nothing in here does I/O."""

from __future__ import annotations

from dataclasses import replace

from kubecollective_operator.model import names
from kubecollective_operator.model.observation import Observation
from kubecollective_operator.plan import conditions, lifecycle, recovery, suspension, teardown
from kubecollective_operator.plan.actions import AddFinalizer, Plan
from kubecollective_operator.plan.running import keep_running


def plan(seen: Observation) -> Plan:
    metadata = seen.group.metadata
    if names.FINALIZER not in metadata.finalizers:
        return Plan(seen.group.status, () if metadata.deletion_timestamp else (AddFinalizer(),))
    made = _plan(seen)
    return replace(made, status=conditions.stamp(made.status, metadata.generation))


def _plan(seen: Observation) -> Plan:
    status = recovery.absorb_report(seen, seen.group.status)
    if seen.group.metadata.deletion_timestamp:
        return teardown.for_deletion(seen, status)
    if status.spec_hash != names.spec_hash(seen.group.spec):
        if lifecycle.has_children(seen):
            return teardown.for_replacement(seen, status)
        status = lifecycle.begin(seen, status)
    if status.completion_time:
        return teardown.after_finishing(seen, status)
    if cause := suspension.cause(seen, status):
        return suspension.suspend(seen, status, cause)
    status = conditions.without(status, conditions.SUSPENDED)
    stale = conditions.tearing_down(status) or lifecycle.has_stale_children(seen)
    if stale and lifecycle.has_children(seen):
        return teardown.for_replacement(seen, status)
    status = conditions.without(status, conditions.TORN_DOWN)
    if suspension.is_queued(seen):
        return suspension.wait_in_queue(seen, status)
    if lost := recovery.lost_head(seen, status):
        status = recovery.record(seen, status, lost)
        if status.completion_time:
            return teardown.after_finishing(seen, status)
        if lifecycle.has_children(seen):
            return teardown.for_replacement(seen, status)
    if not lifecycle.owns_cluster(seen):
        return lifecycle.provision(seen, status)
    return keep_running(seen, suspension.admitted(seen, status))
