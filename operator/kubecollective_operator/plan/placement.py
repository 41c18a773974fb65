"""Which pods a role's coordinator is given, which of them hold ranks, and which are surplus.

The operator assigns the ranks of a plain role. Where pods can stand in for each other, the
coordinator chooses among all of them, so that it needs no operator to do so.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from kubecollective.api import GroupStatus, Role
from kubecollective_operator.model.observation import Observation, ObservedNode, ObservedPod
from kubecollective_worker.contracts import placement
from kubecollective_worker.contracts.protocol import (
    NO_RANK,
    DesiredPod,
    RoleReport,
    SpareReport,
    Step,
)


@dataclass(frozen=True)
class Placement:
    #: What the coordinator is sent.
    pods: tuple[DesiredPod, ...]
    #: Those that hold ranks, in their order.
    members: tuple[DesiredPod, ...]
    #: How many members the role has when none is missing.
    size: int
    spares: tuple[tuple[DesiredPod, SpareReport], ...] = ()


#: By role name.
Placements = Mapping[str, Placement]


def place(observed: Observation, status: GroupStatus, role: Role, lost: set[str]) -> Placement:
    """`lost` has the names of pods that are gone with their nodes."""
    pods = [
        pod
        for pod in sorted(observed.pods, key=lambda pod: (pod.created, pod.name))
        if pod.role == role.role and pod.node and not pod.terminating and pod.name not in lost
    ]
    previous = {
        pod.name: pod.first_rank // role.ranks
        for recorded in status.workers
        if recorded.role == role.role
        for pod in recorded.pods
    }
    if observed.group.spec.chooses_members(role):
        return _as_chosen(observed, role, pods, previous)
    candidates = [placement.Candidate(pod.name, _location(observed, pod.node)) for pod in pods]
    by_name = {pod.name: pod for pod in pods}
    assigned = tuple(
        DesiredPod(name, by_name[name].uid, by_name[name].node, index * role.ranks)
        for name, index in placement.assign(candidates, role.replicas, previous).items()
    )
    return Placement(assigned, assigned, role.replicas)


def surplus(observed: Observation, role: Role, placed: Placement) -> tuple[str, ...] | None:
    """Return the pods to delete for the role's present size, or None if they are not known yet."""
    kept = {pod.name for pod in placed.members}
    others = [pod for pod in observed.pods if pod.role == role.role and pod.name not in kept]
    if not observed.group.spec.chooses_members(role):
        return tuple(sorted(pod.name for pod in others)) if len(kept) == role.replicas else ()
    cluster = observed.cluster
    assert cluster
    # KubeRay would choose by itself among the pods that it has yet to show.
    unseen = len(kept) + len(others) < cluster.replicas[role.role] and not cluster.creation_error
    if len(kept) > role.replicas or (unseen and role.pod_count < cluster.replicas[role.role]):
        return None
    ready = {pod.name for pod, spare in placed.spares if spare.ready}
    others.sort(
        key=lambda pod: (not pod.terminating, bool(pod.node), pod.name in ready, -pod.created)
    )
    return tuple(pod.name for pod in others[: max(len(kept) + len(others) - role.pod_count, 0)])


def report_of(observed: Observation, role: str) -> RoleReport | None:
    report = observed.connection.report
    return next((each for each in (report.roles if report else ()) if each.name == role), None)


def _as_chosen(
    observed: Observation, role: Role, pods: list[ObservedPod], previous: Mapping[str, int]
) -> Placement:
    given = [
        DesiredPod(pod.name, pod.uid, pod.node, NO_RANK, _location(observed, pod.node))
        for pod in pods
    ]
    report = report_of(observed, role.role) or RoleReport(role.role, Step.WAITING)
    places = {uid: index for index, uid in enumerate(report.members)}
    if report.joined and not report.members:  # It still runs on the operator's assignment.
        places = {pod.uid: previous[pod.name] for pod in pods if pod.name in previous}
    members = (replace(p, first_rank=places[p.uid] * role.ranks) for p in given if p.uid in places)
    told = {spare.uid: spare for spare in report.spares}
    return Placement(
        tuple(given),
        tuple(sorted(members, key=lambda pod: pod.first_rank)),
        len(report.members) or role.replicas,
        tuple((p, told.get(p.uid, SpareReport(p.uid))) for p in given if p.uid not in places),
    )


def _location(observed: Observation, node: str) -> tuple[str, ...]:
    labels = observed.nodes.get(node, ObservedNode()).labels
    return (*(labels.get(key, "") for key in observed.group.spec.topology_keys), node)
