"""The agent's methods that reach into running ranks: stacks, output, profiles and interrupts."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kubecollective_worker.agent import tunnels
from kubecollective_worker.agent.rank_monitor import RankMonitor
from kubecollective_worker.contracts.calls import OutputChunk
from kubecollective_worker.contracts.errors import FormationError
from kubecollective_worker.contracts.heartbeat import RankStack
from kubecollective_worker.contracts.limits import describe_size
from kubecollective_worker.contracts.progress import (
    SampledLine,
    profile_time_limit,
)
from kubecollective_worker.contracts.ranks import RankInfo

_SAMPLE_MARGIN = 5.0


class RankRequests:
    """A base of `Agent`, which keeps `_monitors` up to date."""

    def __init__(self) -> None:
        self._monitors: dict[int, RankMonitor] = {}

    async def interrupt(self, call: int) -> None:
        """Raise `Interrupted` in the ranks that are still in the call with this number."""
        await asyncio.gather(*(w.ask("interrupt", call) for w in list(self._monitors.values())))

    async def ask(self, rank: int, request: Sequence[Any], seconds: float) -> Any:
        """Have a rank's probe do a step of a link's formation, or count its collectives."""
        monitor = self._monitors.get(rank)
        answer = await monitor.ask(*request, seconds=seconds) if monitor else None
        return _result(answer)

    async def sample(self, rank: int, seconds: float) -> list[SampledLine]:
        """Find where a rank's main thread spends the next seconds."""
        lines = await self._ask_script(rank, "sample", seconds, seconds=seconds + _SAMPLE_MARGIN)
        return [SampledLine(*line) for line in lines]

    async def profile(self, rank: int, seconds: float, patience: float, most_bytes: int) -> bytes:
        """Record a rank's steps for some seconds, and return the compressed trace."""
        limit = profile_time_limit(seconds, patience)
        file = await self._ask_script(rank, "profile", seconds, patience, seconds=limit)
        return await asyncio.to_thread(_take_trace, Path(file), most_bytes)

    async def open_tunnel(self, ticket: str, info: RankInfo, master: str) -> None:
        await tunnels.open_tunnel(ticket, info, master, self._monitors.get(info.rank))

    async def stacks(self) -> list[RankStack]:
        return await asyncio.gather(*(w.stacks() for w in list(self._monitors.values())))

    async def printed(self, wanted: Mapping[int, tuple[int, int]]) -> dict[int, OutputChunk]:
        """For each rank, the output of a call from an offset on."""
        found = {}
        for rank, (call, offset) in wanted.items():
            monitor = self._monitors.get(rank)
            origin = await monitor.call_origin(call) if monitor else None
            if monitor and origin is not None and self._monitors.get(rank) is monitor:
                found[rank] = monitor.log.read(origin, offset)
        return found

    async def _ask_script(self, rank: int, *request: object, seconds: float) -> Any:
        monitor = self._monitors.get(rank)
        return _result(await monitor.ask_script(*request, seconds=seconds) if monitor else None)


def _take_trace(file: Path, most_bytes: int) -> bytes:
    try:
        if (size := file.stat().st_size) <= most_bytes:
            return file.read_bytes()
    finally:
        file.unlink()
    sizes = f"has {describe_size(size)}, and may have {describe_size(most_bytes)}"
    raise FormationError("TooLarge", f"its compressed trace {sizes}. Record fewer seconds or ranks")


def _result(answer: Any) -> Any:
    if answer is None or "error" in answer:
        failure = answer or {"error": "it did not answer"}
        raise FormationError(failure.get("reason", "LinkFailed"), failure["error"])
    return answer["result"]
