"""`check`: how fast a role's collectives are, and which node slows them."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from kubecollective.api import RoleStatus
from kubecollective.client.call_queue import CallQueue
from kubecollective.client.coordinator import WAIT_SECONDS, CallTransport, CoordinatorClient
from kubecollective.client.group_resource import GroupResource
from kubecollective.client.packing import pack_builtin
from kubecollective_worker.contracts.builtin_calls import BuiltinCall
from kubecollective_worker.fabric.findings import Survey, Timing, rate
from kubecollective_worker.fabric.search import ALL_PAIRS_UP_TO, SLOW_SHARE


@dataclass(frozen=True)
class Result:
    role: RoleStatus
    sweep: list[Timing]
    survey: Survey
    platforms: list[dict[str, Any]]

    def to_json(self) -> dict[str, Any]:
        pods, slow = self.role.pods, self.survey.slow
        per_pod = len(self.platforms) // len(pods)
        return {
            "role": self.role.role,
            "backend": self.role.backend,
            "sweep": [
                {"bytes": t.size, "seconds": t.seconds, "busBandwidth": t.bus_bandwidth}
                for t in self.sweep
            ],
            "pairs": [asdict(pair) for pair in self.survey.pairs],
            "rounds": self.survey.rounds,
            "slowNode": slow and slow.node,
            "ranks": [
                {
                    "rank": rank,
                    "pod": pods[rank // per_pod].name,
                    "node": pods[rank // per_pod].node,
                }
                | platform
                for rank, platform in enumerate(self.platforms)
            ],
        }


def measure(
    resource: GroupResource, role: str, max_bytes: int | None, timeout: float | None
) -> Result:
    coordinator = CoordinatorClient(resource)
    epoch = coordinator.ready_epochs(timeout or WAIT_SECONDS)[role]
    placed = next(found for found in resource.read().status.workers if found.role == role)
    nodes = [pod.node for pod in placed.pods]
    call = pack_builtin(BuiltinCall.CHECK_FABRIC, nodes, max_bytes, timeout=timeout)
    queue = CallQueue(CallTransport(coordinator, role, coordinator.uid), epoch, None)
    try:
        answers = queue.run(call)
    finally:
        queue.close()
    sweep, survey = answers[0][1]
    return Result(placed, sweep, survey, [platform for platform, _ in answers])


def show(result: Result, console: Console) -> None:
    role, survey = result.role, result.survey
    console.print(f"All-reduce on {role.world_size} {role.backend} ranks, with checked values")
    sweep = _table("Size", "Latency", "Bus bandwidth")
    for timing in result.sweep:
        latency = f"{timing.seconds * 1e3:.3f} ms"
        sweep.add_row(decimal(timing.size), latency, rate(timing.bus_bandwidth))
    console.print(sweep)
    nodes = list(dict.fromkeys(pod.node for pod in role.pods))
    if survey.pairs:
        console.print(f"\nPairs of nodes, measured in {survey.rounds} rounds")
        console.print(_matrix(nodes, survey) if len(nodes) <= ALL_PAIRS_UP_TO else _ring(survey))
    if survey.slow:
        console.print(Text(f"\n{survey.slow}.", "bold red"))
    elif len(nodes) < 3:
        console.print("\nIt takes three nodes to tell that one of them stands out.")
    else:
        console.print(Text("\nNo node stands out.", "green"))


def _table(*headings: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, justify="right")
    return table


def _speed(bandwidth: int, survey: Survey) -> Text:
    fastest = max(pair.bandwidth for pair in survey.pairs)
    return Text(rate(bandwidth), "red" if bandwidth < SLOW_SHARE * fastest else "")


def _matrix(nodes: list[str], survey: Survey) -> Table:
    cells = {frozenset(pair.nodes): _speed(pair.bandwidth, survey) for pair in survey.pairs}
    table = _table("", *nodes)
    for row in nodes:
        table.add_row(row, *(cells.get(frozenset((row, column)), "-") for column in nodes))
    return table


def _ring(survey: Survey) -> Table:
    """List the measured pairs, slowest last. For many nodes a matrix would be nearly empty."""
    table = _table("From", "To", "Bandwidth")
    for pair in sorted(survey.pairs, key=lambda pair: -pair.bandwidth):
        table.add_row(*pair.nodes, _speed(pair.bandwidth, survey))
    return table
