"""All that the coordinator needs from Ray, as an interface. `ray_runtime` implements it.

A method of a handle sends its call at once, whether or not the result is ever awaited. The calls
to one actor arrive in the order in which they were sent. Cancelling a wait does not cancel the
call. Awaiting a call that failed raises an `ActorCallError`.
"""

from __future__ import annotations

from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from kubecollective_worker.agent.actor import GracePeriods
from kubecollective_worker.agent.job_starter import Launch
from kubecollective_worker.contracts.calls import Keeping, OutputChunk, RankOutcome, Request
from kubecollective_worker.contracts.heartbeat import Heartbeat, RankStack
from kubecollective_worker.contracts.lease import Lease
from kubecollective_worker.contracts.progress import JobEnd, SampledLine
from kubecollective_worker.contracts.protocol import DesiredRole
from kubecollective_worker.contracts.ranks import Address, RankInfo
from kubecollective_worker.contracts.snapshots import StoreSettings
from kubecollective_worker.contracts.verification import RankVerification
from kubecollective_worker.fabric.findings import SlowNode
from kubecollective_worker.rank.preload.starter import ImportRecord

if TYPE_CHECKING:
    from kubecollective_worker.coordinator.fanout import NumberedCall
    from kubecollective_worker.coordinator.relay import Batch


class ActorCallError(Exception):
    """A call to an actor failed."""

    def __init__(self, details: str, cause: BaseException) -> None:
        super().__init__(details)
        #: The exception that the method raised, or else the runtime's own.
        self.cause = cause


class ActorDead(ActorCallError):
    """The actor has died, or could not be started."""


class ActorUnavailable(ActorCallError):
    """The connection to the actor broke. The actor may still be alive."""


class ActorRaised(ActorCallError):
    """The actor's method raised `cause`."""


@dataclass(frozen=True)
class RayNode:
    """One run of a worker pod's container, as Ray lists it."""

    id: str
    host: str
    pod_uid: str
    #: When the container started.
    started: int


class AgentHandle(Protocol):
    """The remote methods of `agent.actor.Agent`, which runs its calls concurrently."""

    def heartbeat(self, after: int, lease: Lease | None = None) -> Awaitable[Heartbeat]: ...

    def watch(self, epoch: int, pids: Mapping[int, int]) -> Awaitable[None]: ...

    def kill(self, pid: int) -> Awaitable[None]: ...

    def end(self, epoch: int, save: bool = False) -> Awaitable[None]: ...

    def stop_ranks(self, epoch: int, save: bool) -> Awaitable[None]: ...

    def set_grace(self, grace: GracePeriods) -> Awaitable[None]: ...

    def flush_log(self) -> Awaitable[None]: ...

    def interrupt(self, call: int) -> Awaitable[None]: ...

    def ask(self, rank: int, request: Sequence[Any], seconds: float) -> Awaitable[Any]: ...

    def sample(self, rank: int, seconds: float) -> Awaitable[list[SampledLine]]: ...

    def profile(
        self, rank: int, seconds: float, patience: float, most_bytes: int
    ) -> Awaitable[bytes]: ...

    def after_job(self, epoch: int, log_bytes: Mapping[int, int]) -> Awaitable[JobEnd]: ...

    def reserve_port(self, host: str) -> Awaitable[Address]: ...

    def launch(self, rank_infos: Sequence[RankInfo], launch: Launch) -> Awaitable[Heartbeat]: ...

    def import_records(self) -> Awaitable[list[ImportRecord]]: ...

    def preload(
        self, rank_infos: Sequence[RankInfo], launch: Launch, records: Sequence[ImportRecord]
    ) -> Awaitable[None]: ...

    def stop_preloading(self) -> Awaitable[None]: ...

    def resolve_packages(
        self, requirements: Sequence[str], prefer: Sequence[str]
    ) -> Awaitable[tuple[str, ...]]: ...

    def stage_packages(self, pins: Sequence[str]) -> Awaitable[None]: ...

    def give_up_packages(self, but: Sequence[str]) -> Awaitable[None]: ...

    def switch_packages(self, pins: Sequence[str]) -> Awaitable[bool]: ...

    def open_snapshot_store(self, host: str) -> Awaitable[None]: ...

    def configure_snapshots(self, settings: StoreSettings) -> Awaitable[None]: ...

    def hand_over_snapshots(self) -> Awaitable[None]: ...

    def open_tunnel(self, ticket: str, info: RankInfo, master: str) -> Awaitable[None]: ...

    def stacks(self) -> Awaitable[list[RankStack]]: ...

    def printed(
        self, wanted: Mapping[int, tuple[int, int]]
    ) -> Awaitable[dict[int, OutputChunk]]: ...


class RankHandle(Protocol):
    """The remote methods of `rank.actor.Rank`, which runs one call at a time."""

    def start(self) -> Awaitable[int]: ...

    def open_store(self, info: RankInfo) -> Awaitable[Address]: ...

    def join(self, info: RankInfo, master: Address, timeout: float) -> Awaitable[None]: ...

    def verify(self, info: RankInfo, measure: bool) -> Awaitable[RankVerification]: ...

    def qualify(
        self, info: RankInfo, nodes: list[str], least: int
    ) -> Awaitable[tuple[int, SlowNode | None]]: ...

    def enter(self, info: RankInfo, links: list[str]) -> Awaitable[Keeping]: ...

    def execute(
        self, epoch: int, call: int, request: Request, ended_links: Mapping[str, int]
    ) -> Awaitable[RankOutcome]: ...

    def leave(self, epoch: int) -> Awaitable[None]: ...


@dataclass(frozen=True)
class PodActors:
    """One pod's agent, and its ranks by number. The handles can be sent to an actor."""

    agent: AgentHandle
    ranks: Mapping[int, RankHandle]


class RelayHandle(Protocol):
    """The remote methods of `coordinator.relay.Relay`, which runs its calls concurrently."""

    def ping(self) -> Awaitable[None]: ...

    def execute(self, ranks: Sequence[int], call: NumberedCall) -> Awaitable[Batch]: ...

    def next_batch(self) -> Awaitable[Batch]: ...

    def printed(self, offsets: Mapping[int, int | None]) -> Awaitable[dict[int, OutputChunk]]: ...

    def interrupt(self, number: int) -> Awaitable[None]: ...


class ActorRuntime(Protocol):
    """Starts and kills actors in worker pods. Only `node_of` waits."""

    async def node_of(self, pod_uid: str) -> RayNode | None:
        """The node of the pod's latest container, if one has joined."""

    def start_agent(self, node: RayNode, gpus: int, grace: GracePeriods) -> AgentHandle:
        """Start a pod's agent. It holds the ranks' GPUs, so that Ray gives them to nobody else."""

    def start_rank(self, node: RayNode, role: DesiredRole) -> RankHandle: ...

    def start_relay(
        self, node: RayNode, pods: Sequence[PodActors], batch_bytes: int
    ) -> RelayHandle: ...

    def kill(self, actor: AgentHandle | RankHandle | RelayHandle) -> None: ...

    def share(self, value: object) -> object:
        """Store a value once. Given the result as an argument, an actor receives the value."""
