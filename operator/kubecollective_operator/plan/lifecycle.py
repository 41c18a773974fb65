"""The start of a group: a clean status for a new spec, and a cluster for it."""

from __future__ import annotations

from kubecollective.api import CoordinatorStatus, GroupStatus, Role
from kubecollective_operator.model import names
from kubecollective_operator.model.observation import Cause, Observation
from kubecollective_operator.plan import conditions
from kubecollective_operator.plan.actions import CreateCluster, Plan
from kubecollective_worker.contracts.protocol import SLOW_FABRIC

_SOON = 2.0
_RARELY = 10.0


def owns_cluster(seen: Observation) -> bool:
    return seen.cluster is not None and seen.cluster.owner_uid == seen.group.metadata.uid


def has_children(seen: Observation) -> bool:
    return owns_cluster(seen) or bool(seen.pods)


def has_stale_children(seen: Observation) -> bool:
    """Whether anything is left that this spec and this token would not have made."""
    cluster = seen.cluster
    if cluster is None or not owns_cluster(seen):
        return bool(seen.pods)
    current = (cluster.spec_hash, cluster.secret) == (names.spec_hash(seen.group.spec), seen.secret)
    if cluster.queue and resized_roles(seen):  # What a queue has admitted cannot grow.
        return True
    return cluster.deleting or not current or any(p.cluster_uid != cluster.uid for p in seen.pods)


def resized_roles(seen: Observation) -> list[Role]:
    sizes = seen.cluster.replicas if seen.cluster else {}
    return [r for r in seen.group.spec.workers if sizes.get(r.role, r.replicas) != r.replicas]


def begin(seen: Observation, status: GroupStatus) -> GroupStatus:
    """The status of a spec that has not run yet. Only the epochs carry over."""
    spec = seen.group.spec
    backends = dict.fromkeys(spec.backend_of(role) for role in spec.workers)
    return GroupStatus(
        spec_hash=names.spec_hash(spec),
        backend=",".join(backends),
        world_size=spec.world_size,
        epoch=status.epoch,
        coordinator=without_coordinator(status).coordinator,
    )


def without_coordinator(status: GroupStatus) -> GroupStatus:
    """Forget the coordinator, but not which epochs it may have used."""
    known = status.coordinator
    limit = CoordinatorStatus(epoch_limit=known.epoch_limit) if known else None
    return conditions.update(status, coordinator=limit)


def provision(seen: Observation, status: GroupStatus) -> Plan:
    name = names.cluster_name(seen.group.metadata.name)
    if seen.cluster:
        cause = Cause(
            "NameTaken",
            f"The RayCluster {name} belongs to something else. Delete it, or rename this group.",
        )
    else:
        cause = seen.refusal or Cause("CreatingCluster", f"Creating the RayCluster {name}.")
    status = conditions.steps_undone(status, cause, seen.now)
    status = unready(seen, status, cause, "Pending")
    actions = () if seen.cluster else (CreateCluster(),)
    return Plan(status, actions, look_again(seen, status))


def unready(
    seen: Observation, status: GroupStatus, cause: Cause, phase: str, troubled: bool = False
) -> GroupStatus:
    """Say why the group is not ready. It is stalled once a deadline has passed.

    With `troubled`, a formation has failed, and the shorter deadline of the rendezvous counts too.
    """
    status = conditions.put(status, conditions.READY, False, cause, seen.now)
    timeouts = seen.group.spec.timeouts
    start = max(conditions.since(status, kind) for kind in (conditions.READY, conditions.ADMITTED))
    deadline = start + timeouts.provisioning_seconds
    if troubled and conditions.is_true(status, conditions.PROVISIONED):
        provisioned = max(start, conditions.since(status, conditions.PROVISIONED))
        deadline = min(deadline, provisioned + timeouts.rendezvous_seconds)
    stalled = seen.now >= deadline or cause.reason == SLOW_FABRIC  # That one is not tried again.
    status = conditions.not_ready(status, cause, seen.now, stalled)
    was_ready = status.phase in ("Ready", "Recovering")
    return conditions.update(status, phase="Recovering" if was_ready else phase)


def look_again(seen: Observation, status: GroupStatus) -> float:
    """No event tells of a deadline, a dead node or a refusal, so an unready group is polled."""
    return _SOON if seen.now - conditions.since(status, conditions.READY) < 120 else _RARELY
