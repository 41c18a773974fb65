"""Takes a group's pods away in order, within `teardownSeconds`.

The coordinator gets two thirds of that time to destroy the communicators and stop the ranks. Then
the cluster is deleted. Pods that are still there at the deadline are removed by force.
"""

from __future__ import annotations

from dataclasses import replace

from kubecollective.api import GroupStatus
from kubecollective_operator.model import names
from kubecollective_operator.model.observation import Cause, Observation, ObservedPod
from kubecollective_operator.model.timestamps import seconds
from kubecollective_operator.plan import conditions, instruction, lifecycle
from kubecollective_operator.plan.actions import (
    Action,
    DeleteCluster,
    Instruct,
    Plan,
    RemoveFinalizer,
    RemovePod,
    Shield,
)
from kubecollective_worker.contracts.protocol import Step

_DESTROYING = Cause("DestroyingCommunicators", "Destroying the communicators and ending the ranks.")
_REMOVING = Cause("RemovingCluster", "Removing the RayCluster.")
_WAITING = Cause("StoppingPods", "Waiting for the pods to stop.")
_DONE = Cause("TornDown", "The communicators are destroyed and the pods are gone.")
#: Kept back from the deadline, for the forced removal itself.
_MARGIN_SECONDS = 1.0
_POLL_SECONDS = 1.0


def for_deletion(seen: Observation, status: GroupStatus) -> Plan:
    status = conditions.not_ready(status, Cause("Deleted", "The group is being deleted."), seen.now)
    plan = tear_down(seen, conditions.update(status, phase="Terminating"))
    return plan if lifecycle.has_children(seen) else replace(plan, actions=(RemoveFinalizer(),))


def for_replacement(seen: Observation, status: GroupStatus) -> Plan:
    if status.spec_hash != names.spec_hash(seen.group.spec):
        cause = Cause("SpecChanged", "The spec changed, so the group is being replaced whole.")
        status = conditions.without(status, conditions.SUCCEEDED, conditions.SUSPENDED)
        # With no hash, the group starts afresh even if the spec is changed back meanwhile.
        status = conditions.update(status, phase="Provisioning", spec_hash=None)
        status = conditions.not_ready(status, cause, seen.now)
    elif status.phase in ("Initializing", "Ready", "Terminating"):
        cause = Cause("ReplacingCluster", "The RayCluster is gone or out of date, and is replaced.")
        status = lifecycle.unready(seen, status, cause, "Provisioning")
    return tear_down(seen, status)


def after_finishing(seen: Observation, status: GroupStatus) -> Plan:
    release = seconds(status.completion_time) + seen.group.spec.release_after_finished_seconds
    if seen.now >= release or status.condition(conditions.TORN_DOWN):
        return tear_down(seen, status)
    unshield = (Shield(seen.cluster, False),) if seen.cluster and seen.has_budget else ()
    return Plan(status, unshield, again=release - seen.now)


def tear_down(seen: Observation, status: GroupStatus) -> Plan:
    status = conditions.update(status, ready_ranks=0)
    if not lifecycle.has_children(seen):
        status = conditions.steps_undone(lifecycle.without_coordinator(status), _DONE, seen.now)
        return Plan(conditions.put(status, conditions.TORN_DOWN, True, _DONE, seen.now))

    began = conditions.since(status, conditions.TORN_DOWN) if conditions.tearing_down(status) else 0
    deleted = seconds(seen.group.metadata.deletion_timestamp)
    elapsed = seen.now - min(moment for moment in (began, deleted, seen.now) if moment)
    allowed = seen.group.spec.timeouts.teardown_seconds - _MARGIN_SECONDS
    cluster = seen.cluster if lifecycle.owns_cluster(seen) else None

    actions: list[Action] = []
    if cluster and not cluster.deleting and elapsed < allowed * 2 / 3 and _has_ranks(seen, status):
        step = _DESTROYING
        stop = instruction.stop(seen)
        if stop and seen.contact.report and seen.contact.report.applied != stop.digest:
            actions.append(Instruct(stop))
    else:
        status = _give_back_epochs(seen, status)
        step = _REMOVING if cluster and not cluster.deleting else _WAITING
        status = conditions.steps_undone(status, _REMOVING, seen.now)
        if cluster and step is _REMOVING:
            actions.append(DeleteCluster(cluster))
        actions += [
            RemovePod(p) for p in seen.pods if elapsed >= allowed or _is_beyond_grace(seen, p)
        ]
    status = conditions.put(status, conditions.TORN_DOWN, False, step, seen.now)
    again = min(_POLL_SECONDS, allowed - elapsed) if elapsed < allowed else _POLL_SECONDS
    return Plan(status, tuple(actions), again)


def _is_beyond_grace(seen: Observation, pod: ObservedPod) -> bool:
    """A dead node stops nothing, and KubeRay's init container ignores SIGTERM."""
    return seen.on_dead_node(pod) or pod.container("wait-gcs-ready").running


def _has_ranks(seen: Observation, status: GroupStatus) -> bool:
    """Whether a coordinator that can be reached may still hold ranks."""
    if not seen.head or seen.contact.error or not (status.coordinator and status.coordinator.pod):
        return False
    report = seen.contact.report
    return report is None or any(role.step is not Step.STOPPED for role in report.roles)


def _give_back_epochs(seen: Observation, status: GroupStatus) -> GroupStatus:
    """A stopped coordinator uses no more of its grant, so the next one skips no numbers."""
    report, known = seen.contact.report, status.coordinator
    stopped = report is not None and {role.step for role in report.roles} == {Step.STOPPED}
    if report and known and report.instance == known.instance and stopped:
        known = known.model_copy(update={"epoch_limit": max(report.epoch, known.first_epoch - 1)})
    return lifecycle.without_coordinator(conditions.update(status, coordinator=known))
