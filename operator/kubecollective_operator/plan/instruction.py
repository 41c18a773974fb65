"""What the operator tells a coordinator, and the range of epochs that it grants it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, replace

from kubecollective.api import CoordinatorStatus, GroupStatus
from kubecollective_operator.model import names
from kubecollective_operator.model.observation import Observation, ObservedPod, coordinator_address
from kubecollective_operator.plan import conditions
from kubecollective_worker.contracts import protocol
from kubecollective_worker.contracts.protocol import (
    Desired,
    DesiredLink,
    DesiredMember,
    DesiredRole,
    Report,
)

#: How many formations a coordinator can make on its own, at the most, and half that at the least.
EPOCH_GRANT = 1000

Placements = Mapping[str, tuple[protocol.DesiredPod, ...]]


def grant(seen: Observation, status: GroupStatus, head: ObservedPod, report: Report) -> GroupStatus:
    known = status.coordinator or CoordinatorStatus()
    if known.instance != report.instance:
        last = max(known.epoch_limit, status.epoch)
        known = CoordinatorStatus(
            pod=head.name,
            address=coordinator_address(head),
            secret=seen.secret,
            instance=report.instance,
            first_epoch=last + 1,
            epoch_limit=last + EPOCH_GRANT,
        )
    elif known.epoch_limit - status.epoch < EPOCH_GRANT // 2:
        known = known.model_copy(update={"epoch_limit": known.epoch_limit + EPOCH_GRANT})
    return conditions.update(status, coordinator=known)


def desired(seen: Observation, status: GroupStatus, placements: Placements) -> Desired:
    spec, known = seen.group.spec, status.coordinator
    assert known
    roles = tuple(
        DesiredRole(
            name=role.role,
            backend=spec.backend_of(role),
            replicas=role.replicas,
            ranks_per_pod=role.ranks,
            gpus_per_pod=role.gpu_count,
            pods=placements[role.role],
            command=tuple(role.command or ()),
            actor=role.actor or "",
            default_process_group=role.default_process_group,
        )
        for role in spec.workers
    )
    links = tuple(
        DesiredLink(
            link.name,
            spec.backend_of_link(link),
            tuple(DesiredMember(member.role, tuple(member.ranks or ())) for member in link.members),
        )
        for link in spec.links
    )
    message = Desired(
        instance=known.instance,
        group=seen.group.metadata.name,
        roles=roles,
        first_epoch=known.first_epoch,
        epoch_limit=known.epoch_limit,
        charge_limit=known.charged + spec.recovery.max_restarts - status.restarts,
        max_restarts=spec.recovery.max_restarts,
        fail_on_exit_codes=tuple(spec.recovery.fail_on_exit_codes),
        rendezvous_seconds=spec.timeouts.rendezvous_seconds,
        hang_seconds=spec.recovery.hang_timeout_seconds,
        grace_seconds=spec.timeouts.teardown_seconds / 2,
        standby=spec.recovery.standby,
        min_bus_bandwidth=spec.verification.min_bytes_per_second,
        links=links,
        idle_seconds=spec.idle_suspend_seconds or 0,
    )
    return replace(message, digest=names.digest(asdict(message)))


def stop(seen: Observation) -> Desired | None:
    report = seen.contact.report
    if report is None:
        return None
    return Desired(report.instance, seen.group.metadata.name, (), 0, 0, stop=True, digest="stop")
