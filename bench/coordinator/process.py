"""The measured process: the real coordinator and its routes, with a socket in place of Ray."""

import asyncio
import itertools
import logging
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

from aiohttp import web

# The real entry point imports Ray, which is most of an idle coordinator's memory.
import kubecollective_worker.coordinator.__main__  # noqa: F401
from bench.coordinator.channel import Channel
from bench.coordinator.group import METER_PATH, TOKEN
from bench.coordinator.pods import ActorId
from kubecollective_worker.coordinator import pod_monitor
from kubecollective_worker.coordinator.actor_runtime import RayNode
from kubecollective_worker.coordinator.coordinator import Coordinator
from kubecollective_worker.coordinator.server import application


class ChannelRuntime:
    """An `ActorRuntime` whose actors are at the other end of a channel."""

    def __init__(self, channel: Channel) -> None:
        self.actor_calls = 0
        self._channel = channel
        self._actors = itertools.count()
        self._answers: dict[int, asyncio.Future[Any]] = {}

    async def node_of(self, pod_uid: str) -> RayNode:
        return RayNode(pod_uid, "127.0.0.1", pod_uid, started=0)

    def start_agent(self, node: RayNode, *_: object) -> Any:
        return self._start("agent")

    def start_rank(self, node: RayNode, *_: object) -> Any:
        return self._start("rank")

    def start_relay(self, node: RayNode, *args: object) -> Any:
        return self._start("relay", *args)

    def kill(self, actor: Any) -> None:
        self._channel.send("kill", actor.number)

    def share(self, value: object) -> object:
        return value

    def call(self, actor: int, method: str, *args: object) -> asyncio.Future[Any]:
        self.actor_calls += 1
        answer = self._answers[self.actor_calls] = asyncio.get_running_loop().create_future()
        self._channel.send("call", actor, self.actor_calls, method, args)
        return answer

    async def receive(self) -> None:
        async for call, value in self._channel.messages():
            if not (answer := self._answers.pop(call)).cancelled():
                answer.set_result(value)

    def _start(self, kind: str, *args: object) -> "_Handle":
        handle = _Handle(self, next(self._actors))
        self._channel.send("start", handle.number, kind, args)
        return handle


class _Handle:
    def __init__(self, runtime: ChannelRuntime, number: int) -> None:
        self._runtime, self.number = runtime, number

    def __getattr__(self, method: str) -> Callable[..., asyncio.Future[Any]]:
        return partial(self._runtime.call, self.number, method)

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorId, (self.number,)


class _StepTimer:
    """Finds the most CPU time that one step of the event loop takes. Nothing else runs in it."""

    def __init__(self) -> None:
        self._longest = 0.0
        self._run = asyncio.Handle._run

    def restart(self, enabled: bool) -> float:
        """Return the longest step so far. Timing slows each step, so it is on only if asked."""

        def timed(handle: asyncio.Handle) -> None:
            start = time.thread_time()
            self._run(handle)
            self._longest = max(self._longest, time.thread_time() - start)

        asyncio.Handle._run = timed if enabled else self._run  # type: ignore[method-assign,assignment]
        longest, self._longest = self._longest, 0.0
        return longest


async def _serve(pods: socket.socket, listener: socket.socket) -> None:
    runtime, steps = ChannelRuntime(await Channel.over(pods)), _StepTimer()

    async def meter(request: web.Request) -> web.Response:
        longest = steps.restart("steps" in request.query)
        return web.json_response([time.process_time(), runtime.actor_calls, longest])

    app = application(Coordinator(runtime), TOKEN)
    app.router.add_get(METER_PATH, meter)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    await runtime.receive()


def main() -> None:
    logging.basicConfig(level=logging.ERROR)
    # The simulated pods send a heartbeat only when a measure asks, so that none lands in another.
    with mock.patch.object(pod_monitor, "_MISSED_SECONDS", 1e6):
        asyncio.run(_serve(*(socket.socket(fileno=int(number)) for number in sys.argv[1:])))
