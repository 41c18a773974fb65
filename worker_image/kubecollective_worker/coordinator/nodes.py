"""Finds the Ray node that each worker pod has become."""

from __future__ import annotations

import asyncio
import contextlib
import time
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from kubecollective_worker.contracts.protocol import POD_STARTED_LABEL, POD_UID_LABEL

POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Node:
    id: str
    host: str


class Nodes:
    """One cached list of Ray's nodes, so that many waiting pods cost no more than one."""

    def __init__(self) -> None:
        self.connected = asyncio.Event()
        self._by_pod: dict[str, Node] = {}
        self._listed = -POLL_SECONDS
        self._listing = asyncio.Lock()

    async def of(self, pod_uid: str) -> Node | None:
        await self.connected.wait()
        async with self._listing:
            if time.monotonic() - self._listed >= POLL_SECONDS:
                with contextlib.suppress(RayError):  # The last list serves until Ray answers.
                    self._by_pod = _by_pod(await asyncio.to_thread(ray.nodes))
                self._listed = time.monotonic()
        return self._by_pod.get(pod_uid)


def _by_pod(nodes: list[dict[str, Any]]) -> dict[str, Node]:
    """Ray lists a dead container as alive for a while, so the pod's latest one wins."""
    ours = [node for node in nodes if node["Alive"] and POD_UID_LABEL in node["Labels"]]
    ours.sort(key=lambda node: int(node["Labels"][POD_STARTED_LABEL]))
    return {
        node["Labels"][POD_UID_LABEL]: Node(node["NodeID"], node["NodeManagerAddress"])
        for node in ours
    }
