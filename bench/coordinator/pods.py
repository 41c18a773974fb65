"""Simulated agents and ranks, which answer with messages of the real size, and real relays."""

import asyncio
import pickle
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bench.coordinator.channel import Channel
from kubecollective_worker.contracts.calls import Keeping, OutputChunk, RankOutcome
from kubecollective_worker.contracts.heartbeat import Fault, Heartbeat, RankExit, RankStack
from kubecollective_worker.contracts.progress import JobEnd, SampledLine
from kubecollective_worker.contracts.protocol import MAX_LOG_TAIL, VerificationReport
from kubecollective_worker.contracts.ranks import Address, RankInfo, compact
from kubecollective_worker.contracts.verification import RankVerification
from kubecollective_worker.coordinator.actor_runtime import PodActors
from kubecollective_worker.coordinator.relay import Relay

RANKS_PER_POD = 8
#: Copies of larger answers would not fit in one process, which holds all the relays here.
_MAX_COPIED_BYTES = 1 << 16
_FRAME = (
    "/opt/venv/lib/python3.11/site-packages/torch/nn/modules/module.py:{} in _call_impl\n    {}"
)
_STACK = "\n".join(_FRAME.format(line, "return forward(*args, **kwargs)") for line in range(30))
_LOG = "".join(f"step {step}: loss 2.3141, 1.92 s, 8412 tokens/s\n" for step in range(100))


def log_tail(rank: int) -> str:
    """A full log tail. Each rank's differs."""
    return f"{_LOG}rank {rank}\n"[-MAX_LOG_TAIL:]


@dataclass(frozen=True)
class ActorId:
    """What the coordinator's handle to an actor becomes when it is sent here."""

    number: int


class _LocalHandle:
    """A relay's handle to a simulated actor. It copies answers, as Ray does."""

    def __init__(self, actor: object) -> None:
        self._actor = actor

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        async def call(*args: object) -> Any:
            answer = await getattr(self._actor, method)(*args)
            pickled = pickle.dumps(answer)
            return answer if len(pickled) > _MAX_COPIED_BYTES else pickle.loads(pickled)

        return lambda *args: asyncio.create_task(call(*args))


class _Actor:
    def __init__(self, pods: "Pods") -> None:
        self._pods = pods

    def __getattr__(self, method: str) -> Callable[..., Awaitable[None]]:
        """A method that returns nothing does nothing."""
        return lambda *_: asyncio.sleep(0)


class Rank(_Actor):
    async def start(self) -> int:
        return id(self)

    async def open_store(self, info: RankInfo) -> Address:
        return Address(info.host, 1)

    async def verify(self, info: RankInfo, *_: object) -> RankVerification:
        self._rank = info.rank
        return RankVerification(set(), VerificationReport(1.0, 0.001, 10**9, hang_detection=True))

    async def enter(self, *_: object) -> Keeping:
        return Keeping()

    async def execute(self, *_: object) -> RankOutcome:
        return await self._pods.on_call(self._rank)


class Agent(_Actor):
    def __init__(self, pods: "Pods") -> None:
        super().__init__(pods)
        self.ranks: list[int] = []
        self.polled = False
        self._heartbeat = Heartbeat(log_tail=_LOG[-1000:])
        self._changed = asyncio.Event()
        self._interrupted = asyncio.Event()

    def publish(self, **changes: Any) -> None:
        """Send a heartbeat now."""
        self._heartbeat = replace(self._heartbeat, serial=self._heartbeat.serial + 1, **changes)
        self.polled = False
        self._changed.set()
        self._changed = asyncio.Event()

    def end_ranks(self, how: Callable[[int], tuple[int, float, Fault]]) -> None:
        """End the pod's job. `how` gives each rank's exit code, its delay and whose fault it is."""
        now, exits = time.time(), []
        for rank in self.ranks:
            code, delay, fault = how(rank)
            exits.append(
                RankExit(rank, rank, now + delay, code, log_tail=log_tail(rank), fault=fault)
            )
        self.publish(exits=tuple(exits))

    async def until_interrupted(self) -> None:
        await self._interrupted.wait()

    async def heartbeat(self, after: int, *_: object) -> Heartbeat:
        if self._heartbeat.serial == after:
            self.polled = True
            await self._changed.wait()
        return self._heartbeat

    async def watch(self, epoch: int, ranks: Mapping[int, object], *_: object) -> None:
        self.ranks = list(ranks)
        self._pods.agent_of |= dict.fromkeys(ranks, self)
        self.publish(epoch=epoch, exits=(), stalled_seconds=0.0)

    async def reserve_port(self, host: str) -> Address:
        return Address(host, 1)

    async def launch(self, infos: Sequence[RankInfo], *_: object) -> Heartbeat:
        await self.watch(infos[0].epoch, {info.rank: info for info in infos})
        return self._heartbeat

    async def after_job(self, epoch: int, log_bytes: Mapping[int, int]) -> JobEnd:
        wanted = (rank for rank in self.ranks if rank in log_bytes)
        tails = tuple((rank, log_tail(rank).encode()) for rank in wanted)
        return JobEnd(self._heartbeat.progress, tails)

    async def sample(self, rank: int, *_: object) -> list[SampledLine]:
        return []

    async def interrupt(self, *_: object) -> None:
        self._interrupted.set()
        self._interrupted = asyncio.Event()

    async def printed(self, wanted: Mapping[int, tuple[int, int]]) -> dict[int, OutputChunk]:
        self._pods.reads += len(wanted)
        return {
            rank: OutputChunk(offset, self._pods.on_read(rank))
            for rank, (_, offset) in wanted.items()
        }

    async def stacks(self, *_: object) -> list[RankStack]:
        """Every rank but the straggler waits in a collective of the whole world."""
        world = compact(tuple(self._pods.world))
        return [
            RankStack(
                rank,
                f"train.py:{rank % 100} in step\n{_STACK}",
                f"train.py:{rank % 100} in step",
                {} if rank == self._pods.straggler else {"0": world},
                log_tail(rank),
            )
            for rank in self.ranks
        ]


class Pods:
    """All the actors of one group. A measure scripts them through the attributes."""

    def __init__(self, size: int, channel: Channel) -> None:
        self.world = list(range(size))
        self.straggler = size - 3
        self.actors: dict[int, object] = {}
        self.agents: list[Agent] = []
        self.agent_of: dict[int, Agent] = {}
        #: What a rank does in a call, and what it has printed since its output was last read.
        self.on_call: Callable[[int], Awaitable[RankOutcome]]
        self.on_read: Callable[[int], bytes] = lambda _: b""
        #: How often a rank's output has been read, over all ranks.
        self.reads = 0
        self._channel = channel
        self._sending = asyncio.Lock()

    @property
    def started_ranks(self) -> int:
        return sum(isinstance(actor, Rank) for actor in self.actors.values())

    def all_polled(self) -> bool:
        """Whether the coordinator has every pod's last heartbeat, and waits for the next."""
        return all(agent.polled for agent in self.agents)

    async def serve(self) -> None:
        """Answer the coordinator until it ends."""
        async with asyncio.TaskGroup() as calls:
            async for kind, number, *rest in self._channel.messages():
                if kind == "start":
                    self.actors[number] = self._start(*rest)
                elif kind == "kill":
                    self.actors.pop(number, None)
                else:
                    calls.create_task(self._answer(self.actors[number], *rest))
            raise ConnectionError("the coordinator has ended")

    def _start(self, kind: str, args: Sequence[Any]) -> object:
        def local(handle: ActorId) -> Any:
            return _LocalHandle(self.actors[handle.number])

        if kind == "rank":
            return Rank(self)
        if kind == "agent":
            self.agents.append(Agent(self))
            return self.agents[-1]
        pods = [
            PodActors(local(pod.agent), {rank: local(each) for rank, each in pod.ranks.items()})
            for pod in args[0]
        ]
        return Relay(pods, *args[1:])

    async def _answer(self, actor: object, call: int, method: str, args: Sequence[Any]) -> None:
        value = await getattr(actor, method)(*args)
        if method == "heartbeat":  # Each pod has its own connection, so it waits for no other's.
            self._channel.send(call, value)
            return
        async with self._sending:
            self._channel.send(call, value)
            await self._channel.writer.drain()
