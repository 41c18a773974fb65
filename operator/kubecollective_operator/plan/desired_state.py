"""Builds the desired state that the operator sends to a coordinator, and grants it epochs."""

from __future__ import annotations

from dataclasses import asdict, replace

from kubecollective.api import CoordinatorStatus, GroupStatus
from kubecollective_operator.model import names
from kubecollective_operator.model.observation import Observation, ObservedPod, coordinator_address
from kubecollective_operator.plan import conditions, history, packages
from kubecollective_operator.plan.placement import Placements
from kubecollective_worker.contracts.protocol import (
    Desired,
    DesiredLink,
    DesiredMember,
    DesiredRole,
    Report,
)

#: The size of a grant of epochs. A new one is made when half are used, so without the operator a
#: coordinator can form at least half this many communicators.
EPOCH_GRANT = 1000


def grant_epochs(
    observed: Observation, status: GroupStatus, head: ObservedPod, report: Report
) -> GroupStatus:
    """Record the coordinator in the status, with a range of epochs that no other one has used."""
    recorded = status.coordinator or CoordinatorStatus()
    if recorded.instance != report.instance:
        last = max(recorded.epoch_limit, status.epoch)
        recorded = CoordinatorStatus(
            pod=head.name,
            address=coordinator_address(head),
            secret=observed.secret,
            instance=report.instance,
            first_epoch=last + 1,
            epoch_limit=last + EPOCH_GRANT,
        )
    elif recorded.epoch_limit - status.epoch < EPOCH_GRANT // 2:
        recorded = recorded.model_copy(update={"epoch_limit": recorded.epoch_limit + EPOCH_GRANT})
    return conditions.update(status, coordinator=recorded)


def for_running(observed: Observation, status: GroupStatus, placements: Placements) -> Desired:
    """Return the desired state for the spec and these rank assignments."""
    spec, recorded = observed.group.spec, status.coordinator
    assert recorded
    snapshots = spec.recovery.snapshots
    roles = tuple(
        DesiredRole(
            name=role.role,
            backend=spec.backend_of(role),
            replicas=role.replicas,
            ranks_per_pod=role.ranks,
            gpus_per_pod=role.gpu_count,
            pods=placements[role.role].pods,
            command=tuple(role.command or ()),
            actor=role.actor or "",
            default_process_group=role.default_process_group,
            stop_seconds=spec.stop_seconds_of(role),
            saved_step=history.saved_step(status, role.role),
            preload=role.preload,
            chooses_members=spec.chooses_members(role),
            spares=role.spares,
            min_replicas=role.min_replicas or 0,
            replica_step=role.replica_step,
            lease_seconds=spec.recovery.lease_seconds,
            snapshot_memory=snapshots.memory_bytes if snapshots else 0,
            snapshot_copies=snapshots.copies if snapshots else 1,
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
        instance=recorded.instance,
        group=observed.group.metadata.name,
        roles=roles,
        first_epoch=recorded.first_epoch,
        epoch_limit=recorded.epoch_limit,
        charge_limit=recorded.charged + spec.recovery.max_restarts - status.restarts,
        max_restarts=spec.recovery.max_restarts,
        fail_on_exit_codes=tuple(spec.recovery.fail_on_exit_codes),
        rendezvous_seconds=spec.timeouts.rendezvous_seconds,
        hang_seconds=spec.recovery.hang_timeout_seconds,
        grace_seconds=spec.timeouts.teardown_seconds / 2,
        standby=spec.recovery.standby,
        min_bus_bandwidth=spec.verification.min_bytes_per_second,
        links=links,
        idle_seconds=spec.idle_suspend_seconds or 0,
        stall_seconds=spec.recovery.stall_timeout_seconds or 0,
        shrink_after=spec.recovery.shrink_after_seconds,
        replace_stragglers=spec.recovery.on_straggler == "Replace",
        avoid_node_after=spec.recovery.avoid_node_after_failures or 0,
        avoided_nodes=tuple(status.avoided_nodes or ()),
        packages=tuple(spec.packages),
        package_lock=packages.stored_lock(status),
    )
    return replace(message, digest=names.digest(asdict(message)))


def for_stopping(observed: Observation) -> Desired | None:
    """Return the desired state that stops all ranks, or None if no coordinator has reported."""
    report = observed.connection.report
    if report is None:
        return None
    return Desired(
        report.instance, observed.group.metadata.name, (), 0, 0, stop=True, digest="stop"
    )
