"""Feeds events to the state machine, passes its state to the roles and links, and reports it."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import logging
import secrets
from collections.abc import Callable, Collection
from dataclasses import replace

from kubecollective_worker.contracts.errors import RoleUnavailable
from kubecollective_worker.contracts.protocol import (
    Desired,
    LinkReport,
    Report,
    RoleReport,
    Step,
    placement_digest,
)
from kubecollective_worker.contracts.runs import RunReport
from kubecollective_worker.coordinator import prompts, stalls, state_machine
from kubecollective_worker.coordinator.actor_runtime import ActorRuntime
from kubecollective_worker.coordinator.link_runner import LinkRunner
from kubecollective_worker.coordinator.packages import GroupPackages
from kubecollective_worker.coordinator.recoveries import Recoveries
from kubecollective_worker.coordinator.role_runner import RoleRunner
from kubecollective_worker.host.critical_task import critical_task

_log = logging.getLogger(__name__)


class Coordinator:
    """Runs one group. It lives in one event loop."""

    def __init__(self, runtime: ActorRuntime) -> None:
        self.report = Report(instance=secrets.token_hex(8))
        self.roles: dict[str, RoleRunner] = {}
        self.packages = GroupPackages(
            lambda: {name: role.pool.monitors.values() for name, role in self.roles.items()},
            lambda: self.send(state_machine.Tick()),  # for a new report
        )
        self._links: dict[str, LinkRunner] = {}
        self._runs: dict[str, RunReport] = {}
        self._idle = False
        self._recoveries = Recoveries()
        self._runtime = runtime
        self._state = state_machine.State()
        self._placements: dict[str, str] = {}
        self._events: collections.deque[state_machine.Event] = collections.deque()
        self._batching = False
        self._reported = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._stalls: asyncio.Task[None] | None = None
        self._prompts: asyncio.Task[None] | None = None

    def configure(self, desired: Desired) -> None:
        if (before := self._state.desired) and (before.stop or desired.stop):
            desired = replace(before, stop=True, digest=desired.digest)
        self.packages.configure(desired)
        for role in desired.roles:
            self._placements[role.name] = placement_digest(role.pods)
            if role.name not in self.roles:
                self.roles[role.name] = RoleRunner(
                    role, self._runtime, self.send, self._recoveries, self.packages
                )
            if role.command and not self._stalls:
                self._stalls = critical_task(stalls.watch(self.roles.values))
        self._prompts = self._prompts or critical_task(prompts.watch(self.roles.values))
        for wanted in desired.links:
            if wanted.name not in self._links:
                link = LinkRunner(wanted, self.roles, self.send, self._recoveries)
                self._links[wanted.name] = link
                for member in link.roles.values():
                    member.ended_links[link.name] = 0
                    member.abandon_link_callbacks.append(link.abandon)
        # The memberships change in the same batch, so no report pairs new pods with an old Ready.
        self._events.append(state_machine.Configured(desired))
        self._batching = True
        try:
            for role in desired.roles:
                self.roles[role.name].configure(desired, role)
        finally:
            self._batching = False
        self.send(state_machine.Tick())

    def send(self, event: state_machine.Event) -> None:
        self._events.append(event)
        if self._batching:
            return
        loop = asyncio.get_running_loop()
        now = loop.time()
        while self._events:
            self._state = state_machine.advance(self._state, self._events.popleft(), now)
        for name in self._state.roles:
            self.roles[name].apply(self._state)
        for name in self._state.links:
            self._links[name].apply(self._state)
        self._wake_after_backoff(loop, now)
        self._publish()

    def role(self, name: str) -> RoleRunner:
        if not name and len(self.roles) == 1:
            return next(iter(self.roles.values()))
        if name not in self.roles:
            asked = f"has no role {name!r}" if name else "has several roles"
            raise RoleUnavailable(f"the group {asked}: choose one of {', '.join(self.roles)}")
        return self.roles[name]

    def callable_role(self, name: str) -> RoleRunner:
        role = self.role(name)
        if role.spec.command:
            raise RoleUnavailable(f"role {role.name} runs a command, so it takes no calls")
        return role

    def report_run(self, run: RunReport) -> None:
        self._runs[run.role] = run
        self._publish()

    async def next_report(self, after: int, seconds: float) -> Report:
        """Long poll: return the report when its serial differs from `after`, or in `seconds`."""
        if self.report.serial == after:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._reported.wait(), seconds)
        return self.report

    async def linked(self, roles: Collection[str]) -> None:
        """Wait until every link that joins only these roles is ready."""
        while any(link.state.step is not Step.READY for link in self._links_within(roles)):
            await self._reported.wait()

    def unlink(self, roles: Collection[str]) -> None:
        for link in self._links_within(roles):
            link.abandon()

    def _links_within(self, roles: Collection[str]) -> list[LinkRunner]:
        return [link for link in self._links.values() if link.roles.keys() <= set(roles)]

    async def stop_when_idle(self, last_call: Callable[[], float]) -> None:
        """Stop the group once it has had no call for `idle_seconds`.

        The operator does not do this, because a call could then begin after the report of idleness.
        """
        while not self._is_idle(last_call()):
            await self.next_report(self.report.serial, seconds=1)
        self._idle = True
        for role in self.roles.values():
            role.stop_reason = ", because the group was idle. Call again to bring it back"
        await self.stop()

    def _is_idle(self, last_call: float) -> bool:
        desired, roles = self._state.desired, self._state.roles.values()
        if not (desired and desired.idle_seconds) or any(r.step is not Step.READY for r in roles):
            return False
        if self.packages.is_changing:
            return False
        quiet_since = max(last_call, *(role.ready_since or 0.0 for role in roles))
        return asyncio.get_running_loop().time() - quiet_since >= desired.idle_seconds

    async def stop(self) -> None:
        if self._state.desired:
            self.configure(replace(self._state.desired, stop=True))
        while any(role.step is not Step.STOPPED for role in self._state.roles.values()):
            await self._reported.wait()

    def _wake_after_backoff(self, loop: asyncio.AbstractEventLoop, now: float) -> None:
        if self._timer:
            self._timer.cancel()
        waits = [role.not_before for role in self._state.roles.values()]
        waits += [link.not_before for link in self._state.links.values()]
        due = [moment for moment in waits if moment > now]
        if due:
            self._timer = loop.call_at(min(due) + 0.001, self.send, state_machine.Tick())

    def _publish(self) -> None:
        state, before = self._state, self.report
        report = replace(
            before,
            applied=state.desired.digest if state.desired else "",
            epoch=state.epoch,
            charged=state.counted_restarts,
            last_failure=state.last_failure,
            roles=tuple(self._role_report(name, role) for name, role in state.roles.items()),
            links=tuple(
                LinkReport(name, link.step, link.epoch, link.master, link.error, link.transport)
                for name, link in state.links.items()
            ),
            idle=self._idle,
            packages=self.packages.report,
            runs=tuple(self._runs.values()),
            recoveries=self._recoveries.latest,
            failures=self._recoveries.failures,
            avoided_nodes=tuple(
                sorted({node for role in self.roles.values() for node in role.pool.avoided_nodes})
            ),
        )
        if report == before:
            return
        earlier = {(role.name, role.epoch, role.step) for role in before.roles}
        for role in report.roles:
            if (role.name, role.epoch, role.step) not in earlier:
                _log.info("Role %s, epoch %d: %s", role.name, role.epoch, role.step.name.title())
        self.report = replace(report, serial=before.serial + 1)
        self._reported.set()
        self._reported = asyncio.Event()

    def _role_report(self, name: str, role: state_machine.RoleState) -> RoleReport:
        pool, chooses = self.roles[name].pool, self.roles[name].spec.chooses_members
        monitors, members = pool.monitors, pool.membership.pods
        heard = {uid for uid, monitor in monitors.items() if monitor.answers}
        return RoleReport(
            name=name,
            step=role.step,
            epoch=role.epoch,
            joined=bool(role.membership),
            placement=self._placements[name],
            master_address=role.master,
            verification=role.verification,
            trouble=role.failure,
            abandoned=tuple(uid for uid, monitor in monitors.items() if monitor.abandoned),
            answering="".join(["1" if uid in heard else "0" for uid in members]),
            wrong_world=self.roles[name].wrong_world,
            attempts=self.roles[name].training.attempts.reports,
            progress=self.roles[name].training.report,
            members=members if chooses else (),
            spares=pool.spare_reports() if chooses else (),
        )
