"""Copies the coordinator's report of the training into `status.progress`."""

from __future__ import annotations

from kubecollective.api import GroupStatus, Progress, Stall, Straggler
from kubecollective_operator.model.observation import Observation
from kubecollective_operator.model.timestamps import timestamp
from kubecollective_operator.plan import conditions
from kubecollective_worker.contracts.protocol import (
    MAX_LOG_TAIL,
    MAX_MESSAGE,
    Report,
    StallReport,
    StragglerReport,
)
from kubecollective_worker.contracts.text import plain


def apply_report(observed: Observation, status: GroupStatus, report: Report) -> GroupStatus:
    reported = {role.name: role.progress for role in report.roles if role.progress}
    roles = {r.role: reported[r.role] for r in observed.group.spec.workers if r.role in reported}
    if not roles:
        return _without_findings(status)
    name = next((name for name, each in roles.items() if each.step is not None), None)
    progress = status.progress or Progress(role=next(iter(roles)))
    if name:  # Otherwise the figures of an earlier attempt stay.
        main = roles[name]
        progress = Progress(
            role=name,
            step=main.step,
            snapshot_step=main.snapshot_step,
            step_seconds=float(f"{main.step_seconds:.3g}") or None,
            waiting_percent=None if main.waiting is None else round(100 * main.waiting),
            memory=main.memory or None,
            gpu_memory=main.gpu_memory or None,
        )
    stragglers = [_straggler(n, each.straggler) for n, each in roles.items() if each.straggler]
    stalls = (_stall(each.stall) for each in roles.values() if each.stall)
    latest = {
        "time": timestamp(roles[progress.role if name else next(iter(roles))].time, "milliseconds"),
        "straggler": max(stragglers, key=lambda each: each.slowdown_percent, default=None),
        "stall": next(stalls, None),
    }
    return conditions.update(status, progress=progress.model_copy(update=latest))


def without_stale_findings(status: GroupStatus) -> GroupStatus:
    """Remove a straggler and a stall that no coordinator will report the end of."""
    recorded = status.coordinator
    reporting = recorded and recorded.instance and recorded.first_epoch <= status.epoch
    return status if reporting else _without_findings(status)


def _without_findings(status: GroupStatus) -> GroupStatus:
    if not status.progress:
        return status
    cleared = status.progress.model_copy(update={"straggler": None, "stall": None})
    return conditions.update(status, progress=cleared)


def _straggler(role: str, found: StragglerReport) -> Straggler:
    return Straggler(
        role=role,
        rank=found.rank,
        pod=plain(found.pod)[:253],
        node=plain(found.node)[:253],
        slowdown_percent=round(100 * found.slowdown),
        at=plain(found.at)[-253:] or None,
        since=timestamp(found.since),
    )


def _stall(found: StallReport) -> Stall:
    return Stall(
        since=timestamp(found.since),
        message=plain(found.message)[:MAX_MESSAGE],
        stacks=plain(found.stacks)[:MAX_LOG_TAIL],
    )
