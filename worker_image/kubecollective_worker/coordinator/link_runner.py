"""Forms and ends one link, as the state machine decides.

A link is formed through the agents, on a thread of its own in each rank. So it forms again while
the ranks of the other roles are in the middle of a call. On NCCL it must wait until it has their
GPUs to itself: see `rank.reservation`.
"""

from __future__ import annotations

import asyncio
import random
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from kubecollective_worker import backends
from kubecollective_worker.contracts.protocol import MAX_MESSAGE, Desired, DesiredLink, Step
from kubecollective_worker.contracts.ranks import Address, RankInfo
from kubecollective_worker.coordinator import state_machine
from kubecollective_worker.coordinator.actor_runtime import AgentHandle
from kubecollective_worker.coordinator.epoch import Epoch
from kubecollective_worker.coordinator.recoveries import Recoveries
from kubecollective_worker.coordinator.role_runner import RoleRunner
from kubecollective_worker.coordinator.state_machine import LinkBroken, LinkFormed
from kubecollective_worker.coordinator.step_work import StepFailed, gather_by_rank
from kubecollective_worker.host.critical_task import critical_task
from kubecollective_worker.rank.reservation import RESERVE_TIMEOUT_SECONDS


@dataclass(frozen=True)
class _LinkRank:
    """A rank that takes part in a link."""

    agent: AgentHandle
    #: Its role's epoch, and its rank in that.
    epoch: Epoch
    rank: int
    #: Its place in the link.
    info: RankInfo
    rank_offset: int

    def ask(self, *request: object, seconds: float) -> Awaitable[Any]:
        return self.agent.ask(self.rank, request, seconds)

    def join(self, *arguments: object, seconds: float) -> Awaitable[Any]:
        """Join and verify. Wrong values fail the rank's role, so the link is not tried again."""
        return self.epoch.verifying(self.rank, self.ask("join_link", *arguments, seconds=seconds))


class LinkRunner:
    def __init__(
        self,
        link: DesiredLink,
        roles: Mapping[str, RoleRunner],
        send: Callable[[state_machine.Event], None],
        recoveries: Recoveries,
    ) -> None:
        self.name = link.name
        self.roles = {member.role: roles[member.role] for member in link.members}
        self.state = state_machine.LinkState()
        self._link, self._send, self._recoveries = link, send, recoveries
        self._members: list[_LinkRank] = []
        self._work: asyncio.Task[None] | None = None

    def apply(self, state: state_machine.State) -> None:
        before, link = self.state, state.links[self.name]
        self.state = link
        if before.step is not Step.WAITING and (
            link.step is Step.WAITING or link.epoch != before.epoch
        ):
            self._end(before.epoch)
        if link.epoch != before.epoch and link.step is Step.RENDEZVOUS:
            assert state.desired
            self._members = self._number_ranks(link.epoch)
            self._work = critical_task(self._form(link.epoch, state.desired))

    def abandon(self) -> None:
        """End the link's epoch without an error, so that it forms again at once."""
        if self.state.step is Step.READY:
            why = "a call on one of its roles failed, and may have left it out of step"
            self._recoveries.add("", "CallFailed", f"Link {self.name} forms again: {why}")
        self._send(LinkBroken(self.name, self.state.epoch))

    def _end(self, epoch: int) -> None:
        if self._work:
            self._work.cancel()
        for role in self.roles.values():
            role.ended_links[self.name] = epoch
        for member in self._members:
            member.ask("end_link", self.name, epoch, seconds=60)

    def _number_ranks(self, number: int) -> list[_LinkRank]:
        members: list[_LinkRank] = []
        for wanted in self._link.members:
            epoch, offset = self.roles[wanted.role].epoch, len(members)
            assert epoch
            for rank in wanted.ranks or range(len(epoch.rank_infos)):
                info = epoch.rank_infos[rank]
                members.append(
                    _LinkRank(epoch.containers[info.pod_index].agent, epoch, rank, info, offset)
                )
        shared = {"role": self.name, "backend": self._link.backend, "world_size": len(members)}
        return [
            replace(member, info=replace(member.info, rank=rank, epoch=number, **shared))  # type: ignore[arg-type]
            for rank, member in enumerate(members)
        ]

    async def _form(self, epoch: int, desired: Desired) -> None:
        seconds, first = desired.rendezvous_seconds, self._members[0]
        timeout = max(seconds, desired.hang_seconds)
        try:
            if backends.named(self._link.backend).returns_early:
                await self._reserve_gpus(epoch)
            (ports,) = await gather_by_rank(
                {0: first.ask("open_link", asdict(first.info), seconds=seconds)}
            )
            transport, *_ = await gather_by_rank(
                {
                    member.info.rank: member.join(
                        asdict(member.info),
                        [first.info.host, *ports],
                        member.rank_offset,
                        timeout,
                        seconds=seconds,
                    )
                    for member in self._members
                }
            )
        except StepFailed as failed:
            error = ascii(f"its rank {failed.error.rank}: {failed}")[1:-1]
            self._send(LinkBroken(self.name, epoch, error[:MAX_MESSAGE]))
        else:
            master = str(Address(first.info.host, ports[0]))
            self._send(LinkFormed(self.name, epoch, master, transport))

    async def _reserve_gpus(self, epoch: int) -> None:
        async def ask_all(step: str) -> list[bool]:
            request, seconds = (step, self.name, epoch), 5 * RESERVE_TIMEOUT_SECONDS
            return await gather_by_rank(
                {m.info.rank: m.ask(*request, seconds=seconds) for m in self._members}
            )

        while not all(await ask_all("reserve_gpu")):
            await ask_all("release_gpu")
            # At random, or two links could go on taking some of the same ranks from each other.
            await asyncio.sleep(RESERVE_TIMEOUT_SECONDS * random.uniform(0.2, 1.8))
