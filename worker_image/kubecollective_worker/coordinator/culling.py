"""Takes the pods that harm a role out of it: a straggler, or those on a node that fails."""

from __future__ import annotations

import asyncio
from dataclasses import replace

from kubecollective_worker.contracts.protocol import (
    NOT_RETRIED,
    DesiredPod,
    FailureReport,
    StragglerReport,
)
from kubecollective_worker.coordinator import node_faults
from kubecollective_worker.coordinator.epoch import Epoch
from kubecollective_worker.coordinator.node_faults import NodeFailure, Verdict
from kubecollective_worker.coordinator.pool import Pool
from kubecollective_worker.coordinator.recoveries import Recoveries

#: A straggler is replaced once it has been one for so long.
STRAGGLER_SECONDS = 30.0
STRAGGLER = "Straggler"
#: Of ranks whose constructors all raise, the first to do so is blamed.
_NOT_OF_A_NODE = ("PodDeleted", "ActorFailed")
_MOST_FAILURES = 1000


class Culling:
    def __init__(self, pool: Pool, recoveries: Recoveries) -> None:
        self._pool, self._recoveries = pool, recoveries
        self._failures: list[NodeFailure] = []
        #: The epoch and the rank of the present straggler, and when it was first seen.
        self._straggler: tuple[tuple[int, int], float] | None = None

    async def after_failure(self, epoch: Epoch, failure: FailureReport) -> None:
        """Hold a failure against its pod and its node, if it has any."""
        pod = next((pod for pod, _ in epoch.members if pod.name == failure.pod), None)
        if not pod or failure.reason in _NOT_OF_A_NODE or self._all_are_silent(epoch):
            return
        if failure.rank is not None and not epoch.launched and failure.reason not in NOT_RETRIED:
            if epoch.role.outlives_pods:
                self._pool.suspects.add(pod.uid)
            if not any(c.checked for other, c in epoch.members if other.node != pod.node):
                return  # It may be the image, with which no node works.
        latest = _node_failure(epoch, pod, failure.reason, failure.exit_code)
        verdict = node_faults.judge(latest, self._failures, epoch.desired.avoid_node_after)
        if verdict is Verdict.AVOID and epoch.launched and failure.rank is not None:
            # If the script fails on every rank, the fastest node is the first each time.
            nodes = await epoch.nodes_that_exit_with(failure.exit_code)
            self._failures += [replace(latest, node=node) for node in nodes - {pod.node}]
        self._count(epoch, pod, latest)

    def replace_straggler(self, epoch: Epoch, straggler: StragglerReport | None) -> str:
        """Retire a lasting straggler's pod if a spare can take over. Returns why, as a clause."""
        if not (straggler and epoch.desired.replace_stragglers):
            self._straggler = None
            return ""
        if not self._straggler or self._straggler[0] != (epoch.number, straggler.rank):
            self._straggler = ((epoch.number, straggler.rank), _now())
        if _now() - self._straggler[1] < STRAGGLER_SECONDS or not self._pool.ready_spares():
            return ""
        pod, _ = epoch.member_of(straggler.rank)
        earlier = node_faults.recent(self._failures, _now())
        # Ranks that are slow in a second pod too are slow because of their work.
        if any((each.reason, each.first_rank) == (STRAGGLER, pod.first_rank) for each in earlier):
            return ""
        self._pool.retired.add(pod.uid)
        self._count(epoch, pod, _node_failure(epoch, pod, STRAGGLER))
        return (
            f"a spare replaces pod {pod.name} on node {pod.node}, whose rank {straggler.rank} "
            f"made each step {straggler.slowdown:.0%} longer"
        )

    def _count(self, epoch: Epoch, pod: DesiredPod, latest: NodeFailure) -> None:
        verdict = node_faults.judge(latest, self._failures, epoch.desired.avoid_node_after)
        self._failures = [*node_faults.recent(self._failures, _now()), latest][-_MOST_FAILURES:]
        if verdict is Verdict.AVOID and pod.node not in self._pool.avoided_nodes:
            self._pool.avoided_nodes.add(pod.node)
            message = f"Node {pod.node} is avoided from now on: only it fails with {latest.reason}"
            self._recoveries.add(epoch.role.name, "NodeAvoided", message)
        elif verdict is Verdict.MOVE_RANKS and latest.reason != STRAGGLER:
            self._pool.move_ranks(pod.uid)

    def _all_are_silent(self, epoch: Epoch) -> bool:
        """Then it is the head that is cut off."""
        monitors = [self._pool.monitors.get(pod.uid) for pod, _ in epoch.members]
        nodes = {pod.node for pod, _ in epoch.members}
        return len(nodes) > 1 and all(monitor and monitor.is_silent for monitor in monitors)


def _node_failure(
    epoch: Epoch, pod: DesiredPod, reason: str, code: int | None = None
) -> NodeFailure:
    alone = all(other.node == pod.node for other, _ in epoch.members)
    return NodeFailure(_now(), pod.node, pod.first_rank, reason, code, alone)


def _now() -> float:
    return asyncio.get_running_loop().time()
