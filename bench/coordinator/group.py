"""Starts a coordinator with simulated pods, and uses its routes as the operator and a client do."""

import asyncio
import contextlib
import dataclasses
import re
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import aiohttp

from bench.coordinator.channel import Channel
from bench.coordinator.pods import RANKS_PER_POD, Pods
from kubecollective_worker.contracts import protocol, websocket
from kubecollective_worker.contracts.calls import Call, CallResult
from kubecollective_worker.contracts.limits import MIB

TOKEN = "benchmark"
METER_PATH = "/meter"
HANG_SECONDS = 600
#: A coordinator that grows past this is killed, to spare the machine.
MEMORY_CEILING = 1536 * MIB
_POLL_SECONDS = 0.02

T = TypeVar("T")


@dataclass
class Cost:
    """What the coordinator's process spent on something."""

    cpu_seconds: float = 0.0
    actor_calls: int = 0
    #: The most CPU time that it spent without returning to its event loop, if that is timed.
    longest_step: float = 0.0
    #: Of resident memory, with all that it held before.
    peak_bytes: int = 0
    #: How many it has at the end.
    actors: int = 0


@dataclass
class Answer:
    """What a client got for a call."""

    result: CallResult
    output: dict[int, bytes] = field(default_factory=dict)


class Group:
    def __init__(self, pods: Pods, job: bool, pid: int, http: aiohttp.ClientSession) -> None:
        self.pods, self.size = pods, len(pods.world)
        self._job, self._pid, self._http = job, pid, http

    async def get(self, path: str, **query: Any) -> Any:
        async with self._http.get(path, params=query, raise_for_status=True) as response:
            return await response.json()

    async def reset(self) -> None:
        async with self._http.post(websocket.RESET_PATH, raise_for_status=True):
            await self.until_settled()

    async def form(self) -> None:
        command = ("python", "train.py") if self._job else ()
        count = self.size // RANKS_PER_POD
        pods = tuple(
            protocol.DesiredPod(f"pod-{n}", f"uid-{n}", f"node-{n}", n * RANKS_PER_POD)
            for n in range(count)
        )
        role = protocol.DesiredRole(
            "worker", "nccl", count, RANKS_PER_POD, RANKS_PER_POD, pods, command
        )
        instance = (await self.get(protocol.REPORT_PATH))["instance"]
        desired = protocol.Desired(
            instance, "bench", (role,), 1, 1000, 1000, 1000, hang_seconds=HANG_SECONDS
        )
        body = dataclasses.asdict(desired)
        async with self._http.put(protocol.DESIRED_PATH, json=body, raise_for_status=True):
            await self.until_settled()

    async def until_settled(self) -> None:
        """Wait until the role is ready, and a warm one has its standbys."""
        await self.ready()
        await until(lambda: self._job or self.pods.started_ranks == 2 * self.size)
        await self.ready()  # The coordinator answers this after what it does on becoming ready.

    async def report_when(self, holds: Callable[[Any], object]) -> Any:
        report = await self.get(protocol.REPORT_PATH)
        while not holds(report):
            report = await self.get(protocol.REPORT_PATH, after=report["serial"])
        return report

    async def ready(self) -> Any:
        return await self.report_when(lambda r: r["roles"][0]["step"] == protocol.Step.READY)

    async def call(self, rank: int | None = None, stall: Awaitable[None] | None = None) -> Answer:
        """Make a call on a new connection. With `stall`, read nothing until that is done."""
        output: dict[int, bytes] = {}
        values: list[bytes] = []
        async with self._http.ws_connect(websocket.CALLS_PATH, max_msg_size=0) as connection:
            await connection.send_bytes(websocket.encode_call(Call(bytes(1000), rank=rank), ()))
            if stall:
                await stall
            async for frame in connection:
                message = websocket.decode(frame.data)
                if message.type == websocket.RESULT:
                    return Answer(websocket.decode_result(message, values), output)
                if message.type == websocket.PING:
                    await connection.send_bytes(websocket.encode(websocket.PONG))
                elif message.type == websocket.VALUES:
                    values += message.blobs
                elif message.type == websocket.OUTPUTS:
                    for printer, data in websocket.decode_output(message):
                        output[printer] = output.get(printer, b"") + data
        raise ConnectionError("the coordinator closed the connection before the call's result")

    @contextlib.asynccontextmanager
    async def metered(self, time_steps: bool = False) -> AsyncIterator[Cost]:
        """The cost of the block, which is known after it."""
        cost = Cost()
        await until(self.pods.all_polled)
        _reset_peak(self._pid)
        cpu, calls, _ = await self.get(METER_PATH, **({"steps": 1} if time_steps else {}))
        yield cost
        cpu_after, calls_after, cost.longest_step = await self.get(METER_PATH)
        cost.cpu_seconds, cost.actor_calls = cpu_after - cpu, calls_after - calls
        cost.peak_bytes, cost.actors = _peak_bytes(self._pid), len(self.pods.actors)


async def until(holds: Callable[[], object]) -> None:
    while not holds():  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECONDS)


async def with_group(
    work: Callable[[Group], Awaitable[T]], size: int, job: bool, prelude: str
) -> T:
    """Form a group of `size` ranks for `work`. The coordinator's process first runs `prelude`."""
    ours, theirs = socket.socketpair()
    with theirs, socket.create_server(("127.0.0.1", 0)) as listener:
        url = "http://{}:{}".format(*listener.getsockname())
        shared = (theirs.fileno(), listener.fileno())
        program = f"{prelude}\nfrom bench.coordinator import process\nprocess.main()"
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", program, *map(str, shared)),
            pass_fds=shared,
            cwd=Path(__file__).parents[2],
        )

    async def guard_memory() -> None:
        await until(lambda: _peak_bytes(process.pid) > MEMORY_CEILING)
        raise MemoryError(f"the coordinator grew past {MEMORY_CEILING // MIB} MiB")

    async def form_and_work() -> T:
        async with aiohttp.ClientSession(url, headers={"Authorization": f"Bearer {TOKEN}"}) as http:
            group = Group(pods, job, process.pid, http)
            await group.form()
            return await work(group)

    channel = await Channel.over(ours)
    pods = Pods(size, channel)
    working = asyncio.create_task(form_and_work())
    tasks = [working, asyncio.create_task(pods.serve()), asyncio.create_task(guard_memory())]
    try:
        await next(asyncio.as_completed(tasks))  # Only `working` can end without an error.
        return working.result()
    finally:
        for task in tasks:
            task.cancel()
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
        channel.writer.close()


def _reset_peak(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def _peak_bytes(pid: int) -> int:
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    if not found:
        raise ConnectionError("the coordinator has ended")
    return int(found[1]) * 1024
