"""Scripted stand-ins for a pod's rank actors and a job's processes.

They assert what the real ones rely on, such as that a rank leaves one epoch before it joins the
next. A failed assertion fails the test.
"""

import asyncio
from dataclasses import dataclass

from kubecollective_worker.contracts.calls import Keeping, OutputChunk, RankOutcome, Reply
from kubecollective_worker.contracts.errors import FormationError
from kubecollective_worker.contracts.progress import RankProgress
from kubecollective_worker.contracts.protocol import VerificationReport
from kubecollective_worker.contracts.ranks import Address
from kubecollective_worker.contracts.verification import RankVerification
from kubecollective_worker.coordinator.relay import Relay
from kubecollective_worker.coordinator.spare import CHECK_EPOCH
from kubecollective_worker.rank.reservation import RESERVE_TIMEOUT_SECONDS
from tests.unit.coordinator.virtual_time import now

IMPORT_SECONDS = 3.0
PEER_ERROR = "[gloo/transport/tcp/pair.cc:561] Connection closed by peer"
#: As the effect of a fault: the call blocks until it is interrupted, or its epoch is ended.
BLOCK = "block"


@dataclass
class Fault:
    """What happens the next few times that a rank gets a call, or its probe a request."""

    method: str
    role: str
    rank: int
    #: An exception to raise, BLOCK, or an async function of the process.
    effect: object
    times: float


class FakeProcess:
    def __init__(self, container):
        self.container, self.runtime = container, container.runtime
        self.pid = next(self.runtime.numbers)
        self.alive, self.frozen = True, False
        self.death = asyncio.get_running_loop().create_future()
        #: Its place in the last epoch that it was part of.
        self.info = None
        #: The fields of its `RankExit`, once it has one.
        self.exit = None
        #: Since when it has waited in a collective that another rank has not entered.
        self.stalled_since = None
        #: Since when it has been in `init_process_group`, and whether it has left its groups.
        self.joining_since, self.leaving = None, False
        #: Its `Steps`, or a function that gives them, and since when it has done nothing.
        self.steps = self.idle_since = None
        self.output, self.samples = b"", []
        self.at_prompt = False

    def progress(self, rank):
        return RankProgress(rank, 1 << 30, self.steps() if callable(self.steps) else self.steps)

    def die(self, **how):
        if self.alive:
            self.alive, self.exit = False, {"time": now(), **how}
            self.death.set_result(None)
            self.runtime.notify()

    def freeze(self):
        """Stop it, as SIGSTOP does. It answers no call, and only its agent can kill it."""
        self.frozen, self.exit = True, {"time": now(), "frozen": True}
        self.runtime.notify()


class FakeJob(FakeProcess):
    """The process of one rank's command. It runs until a test or its agent ends it."""

    def __init__(self, container, info, launch):
        super().__init__(container)
        self.info, self.launch = info, launch
        #: How long it goes on after SIGTERM, and the grace period that it got with that.
        self.save_seconds, self.grace = 0, None
        jobs = [p for p in self.runtime.processes if isinstance(p, FakeJob) and p.alive]
        earlier = [p for p in jobs if p.info.role == info.role and p.info.epoch != info.epoch]
        assert not earlier, "two attempts of a job run at once"
        self.runtime.processes.append(self)

    def terminate(self, grace):
        if self.grace is None:
            self.grace = grace
            self.die_after(min(self.save_seconds, grace))

    def die_after(self, seconds):
        if seconds:
            asyncio.get_running_loop().call_later(seconds, self.die_after, 0)
        else:
            self.die(code=143, stopped_by_agent=True)


class FakeRank(FakeProcess):
    concurrent = False

    def __init__(self, container, role):
        super().__init__(container)
        self.role = role
        self.imported = self.gpu_failed = self.gpu_busy = False
        #: The last step that it has done in the epoch of `info`. None once it has left.
        self.step = None
        #: The names of the links that it was told it belongs to.
        self.own_links = []
        #: Its `RankInfo`, as a dict, in each link that it has joined.
        self.links = {}
        #: The name and epoch of the link that has reserved its GPU.
        self.reserved_for = None
        self.ended_epoch = self.interrupted_call = self.call = 0
        self.ended_links = {}
        self.runtime.processes.append(self)

    async def start(self):
        if not self.imported:
            await asyncio.sleep(IMPORT_SECONDS)
            self.imported = True
            self.runtime.notify()
        return self.pid

    async def open_store(self, info):
        assert info.rank == 0
        for step in ("join", "verify"):  # A pod's checks all have the same epoch.
            self.runtime.collectives.pop((step, CHECK_EPOCH, info.host), None)
        await self._form("open_store", info, after=[None], collective=False)
        return Address(info.host, 20000 + info.epoch)

    async def join(self, info, master, timeout):
        assert master.port == 20000 + info.epoch
        await self._form("join", info, after=[None, "open_store"])

    async def verify(self, info, measure):
        step = "measure" if measure and self.step == "verify" else "verify"
        await self._form(step, info, after=["join"] if step == "verify" else ["verify"])
        # The last rank is the slowest.
        seconds, bandwidth = 1 + info.rank, self.runtime.bus_bandwidth - info.rank
        measured = VerificationReport(seconds, seconds / 1000, bandwidth, True) if measure else None
        return RankVerification(self.runtime.transports, measured)

    async def qualify(self, info, nodes, least):
        await self._form("qualify", info, after=["verify", "measure"])
        return self.runtime.bus_bandwidth, self.runtime.slow_node

    async def enter(self, info, links):
        await self._form("enter", info, after=["verify", "measure", "qualify"], collective=False)
        self.own_links = links
        if self.role.outlives_pods:
            ranks = (p for p in self.runtime.processes if isinstance(p, FakeRank) and p.alive)
            same = (p for p in ranks if p.step == "enter" and p.role.name == self.role.name)
            assert all(p.info.epoch == info.epoch for p in same), "two attempts run at once"
        return Keeping()

    async def execute(self, epoch, call, request, ended_links):
        """The function that it runs returns the rank and the request's payload."""
        if self.step is None or self.info.epoch != epoch:
            return RankOutcome(None)
        assert self.step == "enter" and call > self.call
        self.call = call
        self.runtime.notify()
        if await self._fault("execute", self.info.rank) is BLOCK:
            await self.runtime.until(
                lambda: self.ended_epoch >= epoch or self.interrupted_call >= call
            )
            return RankOutcome(None)
        result = b"%d:%s" % (self.info.rank, request.payload)
        return RankOutcome(Reply(result), OutputChunk(0, self.output))

    async def leave(self, epoch):
        if self.step and self.info.epoch <= epoch:
            await self._fault("leave", self.info.rank)
            self.step = None
            if self.gpu_failed:
                raise FormationError("DeviceFailed", "its GPU has failed")

    async def answer_link_request(self, rank, request, *args):
        effect = await self._fault(request, rank)
        match request, args:
            case "collectives_begun", ():
                return {}
            case "reserve_gpu", link:
                self.reserved_for = link
                self.runtime.notify()
                return await self.runtime.until(lambda: not self.gpu_busy, RESERVE_TIMEOUT_SECONDS)
            case "release_gpu", (name, epoch):
                self._release_gpu(name, epoch)
            case "open_link", (info,):
                return [20000 + info["epoch"], 30000 + info["epoch"]]
            case "join_link", (info, master, _, _):
                await self._join_link(info, master, blocked=effect is BLOCK)
                return "Gloo" if info["backend"] == "ray" else ""
            case "end_link", (name, epoch):
                self.ended_links[name] = max(epoch, self.ended_links.get(name, 0))
                if name in self.links and self.links[name]["epoch"] <= epoch:
                    del self.links[name]
                self._release_gpu(name, epoch)
                self.runtime.notify()
            case _:
                raise AssertionError(f"a probe knows no request {request}{args}")
        return None

    async def _join_link(self, info, master, blocked):
        name, epoch = info["role"], info["epoch"]

        def ended():
            return self.ended_links.get(name, 0) >= epoch

        assert master[1] == 20000 + epoch
        assert info["backend"] != "nccl" or ended() or self.reserved_for == (name, epoch)
        if blocked:
            await self.runtime.until(ended)
        if not await self._collective(("link", epoch), info["rank"], info["world_size"], ended):
            raise FormationError("LinkFailed", PEER_ERROR)
        self.links[name] = info
        self._release_gpu(name, epoch)

    def _release_gpu(self, name, epoch):
        if self.reserved_for and self.reserved_for[0] == name and self.reserved_for[1] <= epoch:
            self.reserved_for = None
            self.runtime.notify()

    async def _form(self, step, info, after, collective=True):
        def ended():
            return self.ended_epoch >= info.epoch

        assert self.imported
        if ended():
            raise FormationError("RendezvousFailed", "Interrupted")
        assert self.step in after, f"{step} after {self.step}"
        assert self.step is None or self.info == info, "it has not left the epoch before"
        if info.backend == "nccl":
            assert self.info in (None, info), "a process that has used NCCL is used again"
        self.info, self.step = info, step
        if await self._fault(step, info.rank) is BLOCK:
            await self.runtime.until(ended)
        key = (step, info.epoch, info.host if info.epoch == CHECK_EPOCH else None)
        if collective and not await self._collective(key, info.rank, info.world_size, ended):
            raise FormationError("RendezvousFailed", PEER_ERROR)

    async def _collective(self, key, rank, size, ended):
        """Wait for the other ranks. Returns whether all came, and none of them has died."""
        entered = self.runtime.collectives.setdefault(key, {})
        assert rank not in entered, f"two processes are rank {rank}"
        entered[rank] = self
        self.runtime.notify()

        def broken():
            return ended() or not all(peer.alive for peer in entered.values())

        await self.runtime.until(lambda: len(entered) == size or broken())
        return not broken()

    async def _fault(self, method, rank):
        for fault in self.runtime.faults:
            if (fault.method, fault.role, fault.rank) == (method, self.role.name, rank):
                if fault.times <= 0:
                    continue
                fault.times -= 1
                if isinstance(fault.effect, Exception):
                    raise fault.effect
                return fault.effect if fault.effect is BLOCK else await fault.effect(self)
        return None


class FakeRelay(Relay, FakeProcess):
    """The real relay, in a process that can die."""

    concurrent = True

    def __init__(self, container, pods, batch_bytes):
        Relay.__init__(self, pods, batch_bytes)
        FakeProcess.__init__(self, container)
