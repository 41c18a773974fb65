"""Reports a job in which no rank ends a step or begins a collective, and in the end fails it.

Its roles are judged together, because one may rightly wait for another. A rank that waits at a
debugger's prompt is reported at once, so that a forgotten breakpoint is seen, and never fails it.
"""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

from kubecollective_worker.contracts.debugger import attach_command
from kubecollective_worker.contracts.protocol import MAX_LOG_TAIL, MAX_MESSAGE, StallReport
from kubecollective_worker.contracts.ranks import name_ranks
from kubecollective_worker.coordinator import diagnosis, hangs, prompts
from kubecollective_worker.coordinator.epoch import Epoch
from kubecollective_worker.coordinator.role_runner import RoleRunner

#: A stall is reported after so long, or after so many steps' time if that is longer.
REPORT_SECONDS = 120.0
REPORT_STEPS = 10
_LOOK_SECONDS = 1.0
_AT_BREAKPOINT = "At a breakpoint: "


async def watch(roles: Callable[[], Iterable[RoleRunner]]) -> NoReturn:
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        jobs = [role for role in roles() if role.spec.command and not role.finished]
        running = [(role, role.epoch) for role in jobs if role.is_ready and role.epoch]
        if prompts.waiting(role for role, _ in running):
            for role, _ in running:
                _report_prompts(role)
        elif running:
            idle = min(min(each.idle_seconds(), each.seconds_since_prompt()) for _, each in running)
            await _judge(running, idle if len(running) == len(jobs) else 0.0)


def _report_prompts(role: RoleRunner) -> None:
    report = None
    if ranks := [rank for _, rank in prompts.waiting([role])]:
        command = attach_command(role.name, min(ranks), os.environ)
        message = f"{_AT_BREAKPOINT}{name_ranks(ranks)[:200]}. For a prompt, run: {command}"
        last = role.training.stall  # After any other stall this is a new one, with its own Event.
        since = last.since if last and last.message.startswith(_AT_BREAKPOINT) else time.time()
        report = StallReport(since, message[:MAX_MESSAGE], "")
    role.training.set_stall(report)


async def _judge(running: Sequence[tuple[RoleRunner, Epoch]], idle: float) -> None:
    # A role that has made steps says more about the stall than one that only serves it.
    (role, epoch), *others = sorted(running, key=lambda each: not _step_seconds(each[0]))
    limit = epoch.desired.stall_seconds or float("inf")
    patience = min(max(REPORT_SECONDS, REPORT_STEPS * _step_seconds(role)), limit / 2)
    if idle == float("inf"):  # Its last ranks have just exited.
        return
    if idle < patience:
        for each, _ in running:
            each.training.set_stall(None)
    elif idle >= limit:
        stacks = await epoch.stacks()
        if role.is_ready and role.epoch is epoch:
            role.fail(epoch, diagnosis.stall(limit, stacks))
            for other, _ in others:
                other.restart_after_stall()
    elif not role.training.stall:
        stacks = await epoch.stacks()
        what = f"No rank of role {role.name} ends a step or begins a collective"
        message = f"{what}: {hangs.places(stacks)}"[:MAX_MESSAGE]
        if role.epoch is epoch:
            text = hangs.distinct_stacks(stacks, MAX_LOG_TAIL)
            role.training.set_stall(StallReport(time.time() - idle, message, text))


def _step_seconds(role: RoleRunner) -> float:
    return role.training.report.step_seconds if role.training.report else 0.0
