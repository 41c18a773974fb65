"""Has the end of each attempt's output saved in a Secret, before its pods go.

The operator may create Secrets, but not delete them. So it saves a job's first attempts as they
end, and its last ones when it has finished.
"""

from __future__ import annotations

from dataclasses import replace

from kubecollective.api import GroupStatus, SavedLog
from kubecollective_operator.model import names
from kubecollective_operator.model.observation import Observation
from kubecollective_operator.plan import conditions
from kubecollective_operator.plan.actions import Plan, SaveLog

FIRST_ATTEMPTS = 10


def record_saved(observed: Observation, status: GroupStatus) -> GroupStatus:
    saved = [log for log in _not_in(observed, status) if observed.connection.logs.get(log.epoch)]
    if not (saved and status.history):
        return status
    logs = sorted([*status.history.saved_logs, *saved], key=lambda log: log.epoch)
    return conditions.update(status, history=status.history.model_copy(update={"saved_logs": logs}))


def unsaved(observed: Observation, status: GroupStatus) -> list[SavedLog]:
    """The logs to save now. One that the API server has refused is not tried again."""
    group = observed.group
    replaced = status.spec_hash != names.spec_hash(group.spec)
    if group.metadata.deletion_timestamp or replaced or not status.history:
        return []
    logs = [log for log in _not_in(observed, status) if log.epoch not in observed.connection.logs]
    room = max(FIRST_ATTEMPTS - len(status.history.saved_logs), 0)
    return logs if status.completion_time else logs[:room]


def add_to(observed: Observation, planned: Plan) -> Plan:
    saves = (SaveLog(log.epoch, log.secret) for log in unsaved(observed, planned.status))
    return replace(planned, actions=(*saves, *planned.actions))


def _not_in(observed: Observation, status: GroupStatus) -> list[SavedLog]:
    """The logs that the coordinator has, and that the status does not list."""
    report, recorded, history = observed.connection.report, status.coordinator, status.history
    if not (report and recorded and history and report.instance == recorded.instance):
        return []
    offered = {a.epoch for role in report.roles for a in role.attempts if a.has_log}
    offered -= {log.epoch for log in history.saved_logs}
    return [
        SavedLog(role=a.role, epoch=a.epoch, secret=names.log_secret_name(observed.group, a.epoch))
        for a in history.attempts
        if a.epoch in offered
    ]
