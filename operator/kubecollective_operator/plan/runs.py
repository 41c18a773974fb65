"""Keeps each role's latest detached run in `status.runs`, where it outlasts the pods."""

from __future__ import annotations

from kubecollective.api import DetachedRun, GroupStatus
from kubecollective_operator.model.observation import Observation
from kubecollective_operator.model.timestamps import timestamp
from kubecollective_operator.plan import conditions
from kubecollective_worker.contracts.runs import RunState


def complete(observed: Observation, status: GroupStatus) -> GroupStatus:
    """Add the runs to a planned status. One that its coordinator has not seen end is lost."""
    stored, report = observed.group.status, observed.connection.report
    runs = {run.role: run for run in stored.runs or ()}
    if report and report.instance == _instance(stored):
        runs |= {run.role: DetachedRun.from_report(run) for run in report.runs}
    if _instance(status) != _instance(stored):
        runs = {role: _ended(run, observed.now) for role, run in runs.items()}
    kept = [runs[each.role] for each in observed.group.spec.workers if each.role in runs]
    return conditions.update(status, runs=kept or None)


def _instance(status: GroupStatus) -> str:
    return status.coordinator.instance if status.coordinator else ""


def _ended(run: DetachedRun, now: float) -> DetachedRun:
    lost = {
        "state": RunState.LOST.value,
        "completion_time": timestamp(now),
        "message": "the group's coordinator ended first, and the ranks with it",
    }
    return run if run.completion_time else run.model_copy(update=lost)
