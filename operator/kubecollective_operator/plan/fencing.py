"""Keeps a job's next attempt from starting while the last one may still run.

A pod that is gone from the API server may run on: it was deleted by force, or its node is cut off.
Its ranks end within a lease of losing their coordinator. A coordinator waits for that by itself,
but only for pods that it knew, so the operator holds a new one back.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from kubecollective.api import GroupStatus, RoleStatus
from kubecollective_operator.model.observation import Cause, Observation, ObservedPod
from kubecollective_operator.model.timestamps import seconds, timestamp
from kubecollective_operator.plan import conditions
from kubecollective_worker.contracts.protocol import LEASE_SECONDS, Step

#: For the kubelet to kill a coordinator whose pod was deleted by force, and for ranks to die.
_KILL_SECONDS = 5
#: Nodes that are cut off together turn not ready within this time of each other.
_NODE_SECONDS = 20


def set_workers(
    observed: Observation, status: GroupStatus, workers: Sequence[RoleStatus]
) -> GroupStatus:
    """Set `status.workers`, and note the lease of any pod that leaves it while it may run a job."""
    kept = {name for role in workers for name in role.pod_names}
    if any(name not in kept for role in _running_jobs(status) for name in role.pod_names):
        expiry = math.ceil(observed.now + LEASE_SECONDS + _KILL_SECONDS)
        status = conditions.update(status, lease_expiry_time=timestamp(expiry))
    return conditions.update(status, workers=list(workers))


def mark_stopped(observed: Observation, status: GroupStatus) -> GroupStatus:
    """Record the roles that their coordinator has stopped, in pods that all answer."""
    report, recorded = observed.connection.report, status.coordinator
    if not (report and recorded and report.instance == recorded.instance):
        return status
    stopped = {role.name for role in report.roles if role.step is Step.STOPPED and role.joined}
    workers = [
        role.model_copy(update={"stopped": True}) if role.role in stopped else role
        for role in status.workers
    ]
    return conditions.update(status, workers=workers)


def holds_back(observed: Observation, status: GroupStatus) -> Cause | None:
    """Return why the coordinator must not start the job yet, if it must not."""
    report = observed.connection.report
    started = {role.name for role in (report.roles if report else ()) if role.epoch}
    unstarted = any(r.command and r.role not in started for r in observed.group.spec.workers)
    if not unstarted or observed.now >= seconds(status.lease_expiry_time):
        return None
    return Cause(
        "WaitingForLastAttempt",
        f"The last attempt may run in a pod that is gone, until {status.lease_expiry_time}.",
    )


def cut_off_pods(observed: Observation, status: GroupStatus) -> list[ObservedPod]:
    """Return the head and the pods of a job, as far as both are on nodes that are not ready.

    Such pods may still reach the head, and then their lease does not run out.
    """
    running = {name for role in _running_jobs(status) for name in role.pod_names}
    cut_off = [pod for pod in observed.pods if observed.on_dead_node(pod)]
    heads = [pod for pod in cut_off if pod.role is None]
    workers = [pod for pod in cut_off if pod.name in running]
    return heads + workers if heads and workers else []


def awaits_nodes(observed: Observation, status: GroupStatus, waited: float) -> bool:
    """Whether the node of a job's head is not ready, and others may be about to follow."""
    head_is_cut_off = any(pod.role is None and observed.on_dead_node(pod) for pod in observed.pods)
    return head_is_cut_off and waited < _NODE_SECONDS and bool(_running_jobs(status))


def out_of_reach(observed: Observation, status: GroupStatus) -> Cause | None:
    """Report a job that nothing can stop: enough pods for it are cut off with its head."""
    cut_off = {pod.name: pod.node for pod in cut_off_pods(observed, status)}

    def can_run(role: RoleStatus) -> bool:
        count = sum(name in cut_off for name in role.pod_names)
        return count >= min(role.min_replicas or math.inf, len(role.pod_names))

    if not any(map(can_run, _running_jobs(status))):
        return None
    nodes = sorted(set(cut_off.values()))
    return Cause(
        "NodeLost",
        "The job may still be running: its head and enough of its pods are on nodes that are not "
        "ready. It starts again once they are back, or once you delete the Nodes that are really "
        f"off: {', '.join(nodes)}.",
    )


def _running_jobs(status: GroupStatus) -> list[RoleStatus]:
    return [role for role in status.workers if role.job and role.pod_names and not role.stopped]
