"""Starts a group: its first status, its RayCluster, and the deadlines for becoming Ready."""

from __future__ import annotations

from kubecollective.api import CoordinatorStatus, GroupSpec, GroupStatus, History, Role
from kubecollective_operator.model import names
from kubecollective_operator.model.observation import Cause, Observation
from kubecollective_operator.model.timestamps import timestamp
from kubecollective_operator.plan import conditions, cpu_pods, fencing
from kubecollective_operator.plan.actions import CreateCluster, Plan
from kubecollective_worker.contracts.packages import INSTALL_FAILED
from kubecollective_worker.contracts.protocol import NOT_RETRIED

_FAST_POLL_SECONDS = 2.0
_SLOW_POLL_SECONDS = 10.0


def owns_cluster(observed: Observation) -> bool:
    return (
        observed.cluster is not None and observed.cluster.owner_uid == observed.group.metadata.uid
    )


def has_live_cluster(observed: Observation) -> bool:
    return observed.cluster is not None and owns_cluster(observed) and not observed.cluster.deleting


def has_children(observed: Observation) -> bool:
    return owns_cluster(observed) or bool(observed.pods)


def has_stale_children(observed: Observation) -> bool:
    """Whether the RayCluster or a pod is being deleted, or is from another spec or token."""
    cluster = observed.cluster
    if cluster is None or not owns_cluster(observed):
        return bool(observed.pods)
    current = (cluster.spec_hash, cluster.secret) == (
        names.spec_hash(observed.group.spec),
        observed.secret,
    )
    # A RayCluster that a queue has admitted cannot be resized.
    if cluster.queue and (resized_roles(observed) or any(cpu_pods.resize(observed))):
        return True
    spec = observed.group.spec
    if not cluster.can_choose_members and any(map(spec.chooses_members, spec.workers)):
        return True
    return (
        cluster.deleting or not current or any(p.cluster_uid != cluster.uid for p in observed.pods)
    )


def resized_roles(observed: Observation) -> list[Role]:
    """Return the roles whose number of pods differs between the spec and the RayCluster."""
    sizes = observed.cluster.replicas if observed.cluster else {}
    return [r for r in observed.group.spec.workers if sizes.get(r.role, r.pod_count) != r.pod_count]


def initial_status(observed: Observation, status: GroupStatus) -> GroupStatus:
    """Return the status for a spec that has not run yet. It keeps what outlasts the pods."""
    spec = observed.group.spec
    return GroupStatus(
        spec_hash=names.spec_hash(spec),
        backend=backends(spec),
        world_size=spec.world_size,
        epoch=status.epoch,
        coordinator=without_coordinator(status).coordinator,
        lease_expiry_time=fencing.set_workers(observed, status, []).lease_expiry_time,
        secret_uid=status.secret_uid,
        avoided_nodes=status.avoided_nodes,
        packages=status.packages,
        history=History(start_time=timestamp(observed.now, "milliseconds")),
    )


def backends(spec: GroupSpec) -> str:
    return ",".join(dict.fromkeys(spec.backend_of(role) for role in spec.workers))


def without_coordinator(status: GroupStatus) -> GroupStatus:
    """Remove the coordinator from the status, but keep the limit of the epochs it may have used."""
    recorded = status.coordinator
    limit = CoordinatorStatus(epoch_limit=recorded.epoch_limit) if recorded else None
    return conditions.update(status, coordinator=limit)


def provision(observed: Observation, status: GroupStatus) -> Plan:
    """Plan for a group that has no RayCluster: create one, unless the name is taken."""
    name = names.cluster_name(observed.group.metadata.name)
    if observed.cluster:
        cause = Cause(
            "NameTaken",
            f"The RayCluster {name} belongs to something else. Delete it, or rename this group.",
        )
    else:
        cause = observed.creation_error or Cause(
            "CreatingCluster", f"Creating the RayCluster {name}."
        )
    status = conditions.reset_steps(status, cause, observed.now)
    status = mark_not_ready(observed, status, cause, "Pending")
    actions = () if observed.cluster else (CreateCluster(),)
    return Plan(status, actions, poll_interval(observed, status))


def mark_not_ready(
    observed: Observation, status: GroupStatus, cause: Cause, phase: str, failing: bool = False
) -> GroupStatus:
    """Set `Ready` to false, and `Stalled` once `provisioningSeconds` have passed.

    `failing` means that a formation has failed, so the shorter `rendezvousSeconds` applies too.
    """
    status = conditions.put(status, conditions.READY, False, cause, observed.now)
    timeouts = observed.group.spec.timeouts
    start = max(
        conditions.last_transition(status, kind) for kind in (conditions.READY, conditions.ADMITTED)
    )
    deadline = start + timeouts.provisioning_seconds
    if failing and conditions.is_true(status, conditions.PROVISIONED):
        provisioned = max(start, conditions.last_transition(status, conditions.PROVISIONED))
        deadline = min(deadline, provisioned + timeouts.rendezvous_seconds)
    # A formation that was too slow or gave wrong values is not retried, so waiting is useless.
    # An installer has made its own retries by the time that it fails.
    stalled = observed.now >= deadline or cause.reason in (*NOT_RETRIED, INSTALL_FAILED)
    status = conditions.not_ready(status, cause, observed.now, stalled)
    was_ready = status.phase in ("Ready", "Recovering")
    return conditions.update(status, phase="Recovering" if was_ready else phase)


def poll_interval(observed: Observation, status: GroupStatus) -> float:
    """Return the seconds until the next reconcile of a group that is not Ready.

    It is polled because no event signals a deadline, a dead node or a rejected creation.
    """
    unready_seconds = observed.now - conditions.last_transition(status, conditions.READY)
    return _FAST_POLL_SECONDS if unready_seconds < 120 else _SLOW_POLL_SECONDS
