"""Fails a job that has run for longer than `timeouts.runSeconds`."""

from __future__ import annotations

from dataclasses import replace

from kubecollective.api import GroupStatus
from kubecollective_operator.model.observation import Cause, Observation
from kubecollective_operator.model.timestamps import seconds, timestamp
from kubecollective_operator.plan import conditions, contact
from kubecollective_operator.plan.actions import Plan
from kubecollective_worker.contracts.protocol import Step

_LAUNCHED = (Step.LAUNCHING, Step.READY, Step.SUCCEEDED)


def start_clock(observed: Observation, status: GroupStatus) -> GroupStatus:
    """Set `startTime` when any role first launches its command, whatever the others wait for."""
    spec, report = observed.group.spec, observed.connection.report
    if status.start_time or not spec.is_job:
        return status
    if conditions.is_true(status, conditions.INITIALIZED):  # Perhaps under an earlier release.
        since = conditions.last_transition(status, conditions.INITIALIZED)
        return conditions.update(status, start_time=timestamp(since))
    launched = {role.name for role in (report.roles if report else ()) if role.step in _LAUNCHED}
    if any(role.command and role.role in launched for role in spec.workers):
        return conditions.update(status, start_time=timestamp(observed.now))
    return status


def enforce(observed: Observation, status: GroupStatus) -> GroupStatus:
    deadline = _deadline(observed, status)
    if deadline is None or observed.now < deadline or _may_have_succeeded(observed, status):
        return status
    limit = observed.group.spec.timeouts.run_seconds
    cause = Cause("DeadlineExceeded", f"The job has run for its timeouts.runSeconds of {limit}.")
    return conditions.fail(status, cause, observed.now, is_job=True)


def requeue_by(observed: Observation, planned: Plan) -> Plan:
    """Have the group reconciled again at its deadline, if nothing does so sooner."""
    deadline = _deadline(observed, planned.status)
    if deadline is None or deadline <= observed.now:
        return planned
    left = deadline - observed.now
    return replace(planned, requeue_after=min(left, planned.requeue_after or left))


def _deadline(observed: Observation, status: GroupStatus) -> float | None:
    limit = observed.group.spec.timeouts.run_seconds
    running = status.start_time and not status.completion_time
    return seconds(status.start_time) + limit if limit and running else None


def _may_have_succeeded(observed: Observation, status: GroupStatus) -> bool:
    """Whether the job has succeeded, or may have while the operator was down."""
    report = observed.connection.report
    if report is None:
        return contact.is_pending(observed, status)
    done = {role.name for role in report.roles if role.step is Step.SUCCEEDED}
    return all(role.role in done for role in observed.group.spec.workers if role.command)
