"""Derives the phase, the conditions and the roles' status from the coordinator's report."""

from __future__ import annotations

from collections.abc import Sequence

from kubecollective.api import (
    GroupStatus,
    LinkStatus,
    PodStatus,
    Role,
    RoleStatus,
    SpareStatus,
    Verification,
)
from kubecollective_operator.model.observation import Cause, Observation
from kubecollective_operator.model.timestamps import timestamp
from kubecollective_operator.plan import (
    budget,
    conditions,
    contact,
    crashes,
    fencing,
    lifecycle,
    packages,
    pod_problems,
    sizes,
)
from kubecollective_operator.plan.placement import Placement, Placements
from kubecollective_worker.contracts.protocol import (
    MAX_MESSAGE,
    NOT_RETRIED,
    WRONG_VALUES,
    LinkReport,
    RoleReport,
    Step,
    placement_digest,
)
from kubecollective_worker.contracts.text import plain

UNKNOWN_STEP = "UnknownStep"

_UP = (Step.READY, Step.SUCCEEDED)
_VERIFIED = (Step.LAUNCHING, *_UP)
_JOINED = (Step.VERIFYING, *_VERIFIED)

_STARTING = Cause("StartingRanks", "Starting the ranks and joining them at the master address.")
_VERIFYING = Cause("Verifying", "Checking an all-reduce and an all-gather on every rank.")
_LINKING = Cause("FormingLinks", "Forming and verifying the links between the roles.")
_NEWER_COORDINATOR = Cause(
    UNKNOWN_STEP,
    "The coordinator reports a step that this operator does not know, so the group is left alone. "
    "If that lasts, upgrade the operator.",
)
_LAUNCHING = Cause("Launching", "Starting the command or the actors.")


def update_status(
    observed: Observation, status: GroupStatus, placements: Placements
) -> GroupStatus:
    spec, report = observed.group.spec, observed.connection.report
    reported = {role.name: role for role in (report.roles if report else ())}
    roles = [_current_report(reported.get(role.role), role, placements) for role in spec.workers]
    status = _with_roles_and_links(observed, status, roles, placements)
    status = _with_wrong_world(observed, status, roles)
    if _has_failed(observed, status, roles):
        return budget.mark_failed(observed, status)
    jobs = [found for role, found in zip(spec.workers, roles, strict=True) if role.command]
    if jobs and all(job.step is Step.SUCCEEDED for job in jobs):
        return _mark_succeeded(
            observed, _set_steps(observed, status, len(conditions.STEPS), _LAUNCHING)
        )

    if any(role.step is Step.UNKNOWN for role in roles):
        return lifecycle.mark_not_ready(observed, status, _NEWER_COORDINATOR, "Provisioning")

    reached, activity = _steps_reached(observed, status, roles)
    problem = activity and _problem(observed, status, roles, activity, provisioned=reached > 0)
    if not reached:
        problem = sizes.waiting(observed, status, roles) or problem
    if activity is None and not all(link.ready for link in status.links):
        reached, activity = 3, _LINKING
        failed = (link for link in (report.links if report else ()) if link.trouble)
        problem = next(
            (Cause("LinkFailed", f"Link {k.name}: {plain(k.trouble)}") for k in failed), None
        )
    status = _set_steps(observed, status, reached, problem or activity or _LAUNCHING)
    if activity:
        phase = "Initializing" if reached else "Provisioning"
        return lifecycle.mark_not_ready(
            observed, status, problem or activity, phase, problem is not None
        )
    alive = f"All {status.world_size} ranks are verified and alive."
    if status.last_failure and status.last_failure.reason == WRONG_VALUES:
        alive += " An earlier verification gave wrong values: see lastFailure."
    alive += sizes.shortfall(observed, status) + _caveat(status)
    status = conditions.ready(status, Cause("AllRanksReady", alive), observed.now)
    return conditions.update(status, phase="Ready")


def _with_wrong_world(
    observed: Observation, status: GroupStatus, roles: Sequence[RoleReport]
) -> GroupStatus:
    """Report a job that trains in another world than its role's. It may mean to, so it runs on."""
    for role in roles:
        if role.wrong_world:
            cause = Cause("OwnWorld", f"Role {role.name}: {plain(role.wrong_world)}.")
            return conditions.put(status, conditions.WRONG_WORLD, True, cause, observed.now)
    return conditions.without(status, conditions.WRONG_WORLD)


def _caveat(status: GroupStatus) -> str:
    wrong = conditions.is_true(status, conditions.WRONG_WORLD)
    return " But the job's world is not its role's: see the condition WrongWorld." if wrong else ""


def _has_failed(observed: Observation, status: GroupStatus, roles: Sequence[RoleReport]) -> bool:
    failure = status.last_failure
    if any(role.step is Step.FAILED for role in roles):
        # A failed group's conditions are final, and its pods go, so the cause must be known first.
        return not crashes.awaits_kubelet(observed, failure)
    if failure is None or not crashes.is_fatal(observed, failure):
        return False
    return any(role.name == failure.role and role.trouble for role in roles)  # Not yet mended.


def _current_report(report: RoleReport | None, role: Role, placements: Placements) -> RoleReport:
    """Return the role's report, or `Waiting` if that is about other pods and is not final."""
    name, placed = role.role, placements[role.role]
    if report is None:
        return RoleReport(name, Step.WAITING)
    final = report.step in (Step.SUCCEEDED, Step.FAILED)
    # A coordinator's own choice stands while its members do, whatever happens to the spares.
    same_pods = bool(report.members) or report.placement == placement_digest(placed.members)
    if final or (same_pods and len(placed.members) == placed.size and role.runs_on(placed.size)):
        return report
    return RoleReport(name, Step.WAITING, report.epoch, trouble=report.trouble)


def _steps_reached(
    observed: Observation, status: GroupStatus, roles: Sequence[RoleReport]
) -> tuple[int, Cause | None]:
    """Return how many of `conditions.STEPS` are true, and what is in progress, if anything."""
    if missing := [r.name for r in roles if not (r.joined or r.step is Step.SUCCEEDED)]:
        return 0, fencing.holds_back(observed, status) or pod_problems.wait(observed, missing)
    if installing := packages.activity(observed):
        return 2, installing
    for reached, steps, activity in (
        (2, _JOINED, _STARTING),
        (3, _VERIFIED, _VERIFYING),
        (4, _UP, _LAUNCHING),
    ):
        if not all(role.step in steps for role in roles):
            return reached, activity
    return 4, None


def _problem(
    observed: Observation,
    status: GroupStatus,
    roles: Sequence[RoleReport],
    activity: Cause,
    provisioned: bool,
) -> Cause | None:
    """Return what is wrong with a group that is not ready, or None if it is only starting."""
    for role in roles:
        # While such a role's pods are all there, it is only waiting for a person.
        rejected = role.joined and role.step is Step.WAITING
        if rejected and role.trouble and role.trouble.reason in NOT_RETRIED:
            return Cause(role.trouble.reason, plain(role.trouble.message))
    if not provisioned and (cause := pod_problems.diagnose(observed)):
        return cause
    if cause := contact.never_answered(observed) or packages.obstacle(observed):
        return cause
    if (failure := status.last_failure) and any(role.trouble for role in roles):
        if provisioned or activity == pod_problems.WAITING_FOR_PODS:
            return Cause(failure.reason, failure.message)
        return Cause(failure.reason, f"{failure.message.removesuffix('.')}. {activity.message}")
    return None


def _set_steps(observed: Observation, status: GroupStatus, reached: int, why: Cause) -> GroupStatus:
    pods = sum(len(role.pods) for role in status.workers)
    masters = ", ".join(role.master_address for role in status.workers if role.master_address)
    done = (
        Cause("PodsJoined", f"All {pods} worker pods run and have joined Ray."),
        Cause("RanksAssigned", f"Each of the {status.world_size} ranks has its pod and device."),
        Cause("RanksJoined", f"Every rank has joined{masters and ' at '}{masters}."),
        Cause("Verified", "An all-reduce and an all-gather gave the right values on every rank."),
    )
    for index, (step, cause) in enumerate(zip(conditions.STEPS, done, strict=True)):
        true = index < reached
        status = conditions.put(status, step, true, cause if true else why, observed.now)
    return status


def _with_roles_and_links(
    observed: Observation, status: GroupStatus, roles: Sequence[RoleReport], placements: Placements
) -> GroupStatus:
    spec = observed.group.spec
    workers = [
        RoleStatus(
            role=role.role,
            backend=spec.backend_of(role),
            job=True if role.command else None,
            world_size=placements[role.role].size * role.ranks,
            epoch=report.epoch,
            master_address=report.master_address[:64] or None,
            pods=[
                PodStatus(name=pod.name, node=pod.node, first_rank=pod.first_rank)
                for pod in placements[role.role].members
            ],
            spares=_spares(observed, status, placements[role.role])
            if spec.chooses_members(role)
            else None,
            min_replicas=role.least_replicas if role.spares or role.min_replicas else None,
            hang_detection=report.verification.hang_detection if report.verification else None,
            stop_seconds=spec.stop_seconds_of(role),
            stopped=True if report.step is Step.SUCCEEDED else None,
        )
        for role, report in zip(spec.workers, roles, strict=True)
    ]
    ready = (w.world_size for w, report in zip(workers, roles, strict=True) if report.step in _UP)
    status = conditions.update(
        fencing.set_workers(observed, status, workers),
        ray_cluster=observed.cluster.name if observed.cluster else None,
        backend=lifecycle.backends(spec),
        world_size=sum(role.world_size for role in workers),
        links=_link_statuses(
            observed, workers, {role.name for role in roles if role.step in _VERIFIED}
        ),
        ready_ranks=sum(ready),
    )
    measured = [role.verification for role in roles if role.verification]
    if len(measured) < len(roles):
        return status
    # A role of one rank sends no bytes, so it has no bandwidth.
    bandwidths = [found.bus_bandwidth for found in measured if found.bus_bandwidth]
    transports = sorted({name for found in measured for name in found.transports})
    verification = Verification(
        first_collective_seconds=round(max(m.first_collective_seconds for m in measured), 6),
        latency_seconds=round(max(found.latency_seconds for found in measured), 6),
        bus_bandwidth=min(bandwidths, default=None),
        transport=",".join(transports)[:253] or None,
    )
    return conditions.update(status, verification=verification)


def _spares(observed: Observation, status: GroupStatus, placed: Placement) -> list[SpareStatus]:
    """Only those that a coordinator is or was sent: one that leaves prolongs the lease."""
    sent = observed.connection.report and not fencing.holds_back(observed, status)
    listed = {name for role in status.workers for name in role.pod_names}
    return [
        SpareStatus(
            name=pod.name,
            node=pod.node,
            ready=spare.ready,
            message=plain(spare.trouble)[:MAX_MESSAGE] or None,
        )
        for pod, spare in placed.spares
        if sent or pod.name in listed
    ]


def _link_statuses(
    observed: Observation, workers: Sequence[RoleStatus], verified_roles: set[str]
) -> list[LinkStatus]:
    world_sizes = {role.role: role.world_size for role in workers}
    spec, report = observed.group.spec, observed.connection.report
    reported = {link.name: link for link in (report.links if report else ())}
    found = []
    for link in spec.links:
        state = reported.get(link.name, LinkReport(link.name, Step.WAITING))
        roles = {member.role for member in link.members}
        found.append(
            LinkStatus(
                name=link.name,
                backend=spec.backend_of_link(link),
                world_size=sum(len(m.ranks or ()) or world_sizes[m.role] for m in link.members),
                ready=state.step is Step.READY and roles <= verified_roles,
                epoch=state.epoch,
                master_address=state.master_address[:64] or None,
                transport=state.transport[:64] or None,
            )
        )
    return found


def _mark_succeeded(observed: Observation, status: GroupStatus) -> GroupStatus:
    cause = Cause("Succeeded", "The command ended with 0 on every rank." + _caveat(status))
    status = conditions.ready(status, cause, observed.now)
    status = conditions.put(status, conditions.SUCCEEDED, True, cause, observed.now)
    return conditions.update(
        status, phase="Succeeded", ready_ranks=0, completion_time=timestamp(observed.now)
    )
