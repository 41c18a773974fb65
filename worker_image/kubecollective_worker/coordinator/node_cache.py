"""Finds the Ray node that runs in each worker pod."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence

from kubecollective_worker.coordinator.actor_runtime import RayNode

POLL_SECONDS = 0.1


class NodeCache:
    """One cached list of Ray's nodes, so that many waiting pods cost no more than one."""

    def __init__(self, list_nodes: Callable[[], Awaitable[Sequence[RayNode] | None]]) -> None:
        """`list_nodes` returns None if Ray does not answer. The last list then stays in use."""
        self._list_nodes = list_nodes
        self._by_pod: dict[str, RayNode] = {}
        self._listed_at = -math.inf
        self._listing = asyncio.Lock()

    async def of(self, pod_uid: str) -> RayNode | None:
        loop = asyncio.get_running_loop()
        async with self._listing:
            if loop.time() - self._listed_at >= POLL_SECONDS:
                if (nodes := await self._list_nodes()) is not None:
                    # Ray lists a dead container as alive for a while, so a pod's latest one wins.
                    oldest_first = sorted(nodes, key=lambda node: node.started)
                    self._by_pod = {node.pod_uid: node for node in oldest_first}
                self._listed_at = loop.time()
        return self._by_pod.get(pod_uid)
