"""`kubectl collective status`: prints a group's conditions, ranks, links and last failure."""

from __future__ import annotations

from collections.abc import Iterable

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kubecollective.api import (
    CollectiveGroup,
    Condition,
    Failure,
    LinkStatus,
    Progress,
    Verification,
)
from kubecollective.client import readiness
from kubecollective.client.table import pod_rows
from kubecollective.plugin import detached, figures


def show(group: CollectiveGroup, console: Console) -> None:
    status = group.status
    console.print(figures.title(group))
    console.print(
        f"{status.ready_ranks}/{status.world_size} ranks ready, backend {status.backend or '-'}, "
        f"epoch {status.epoch}, restarts {status.restarts}/{group.spec.recovery.max_restarts}"
    )
    if status.observed_generation < group.metadata.generation:
        console.print("The operator has not acted on the present spec yet.", style="yellow")
    if status.progress:
        _show_progress(status.progress, console)
    for run in status.runs or ():
        console.print(detached.describe(run))
    if status.verification and (measured := _measurements(status.verification)):
        console.print(f"Verified: {measured}")
    if undetected := [role.role for role in status.workers if role.hang_detection is False]:
        console.print(
            f"Hang detection is off in {', '.join(undetected)}: torch's flight recorder counts "
            "nothing. Check TORCH_FR_BUFFER_SIZE.",
            style="yellow",
        )
    for spare in (spare for role in status.workers for spare in role.spares or ()):
        if spare.message:
            console.print(Text(f"Pod {spare.name} has failed its check: {spare.message}", "yellow"))
    if (wanted := group.spec.cpu_pods) and (found := status.cpu_pods):
        line = f"CPU pods: {found.ready}/{wanted.replicas} ready. {found.message or ''}"
        console.print(Text(line.rstrip(), "yellow" if found.message else ""))
    if status.avoided_nodes:
        console.print(Text(f"Avoided nodes: {', '.join(status.avoided_nodes)}", "yellow"))
    columns = ("CONDITION", "STATUS", "AGE", "REASON", "MESSAGE")
    _table(console, columns, map(_condition_row, status.conditions))
    _table(console, ("NODE", "ROLE", "RANKS", "POD"), sorted(pod_rows(group), key=lambda r: r[0]))
    _table(console, ("LINK", "READY", "RANKS", "BACKEND", "EPOCH"), map(_link_row, status.links))
    if status.last_failure:
        console.print()
        show_failure(status.last_failure, console)


def show_failure(failure: Failure, console: Console) -> None:
    when = f", {figures.age(failure.time)} ago" if failure.time else ""
    console.print(
        Text.assemble((f"Last failure{when}: ", "bold red"), readiness.describe_failure(failure))
    )
    _quote(failure.log_tail, console)


def _show_progress(progress: Progress, console: Console) -> None:
    if progress.step is not None:
        pace = f", {figures.duration(progress.step_seconds)} each" * bool(progress.step_seconds)
        goodput = f", goodput {progress.goodput_percent}%" * (progress.goodput_percent is not None)
        kept = f". Snapshot of step {progress.snapshot_step:,}" if progress.snapshot_step else ""
        console.print(f"Step {progress.step:,}{pace}{goodput}{kept}")
    if progress.straggler:
        console.print(Text.assemble(("Straggler: ", "bold red"), progress.straggler.describe()))
    if stall := progress.stall:
        label = f"Stall, for {figures.age(stall.since or '')}: "
        console.print(Text.assemble((label, "bold red"), stall.message))
        _quote(stall.stacks, console)


def _quote(text: str, console: Console) -> None:
    for line in text.splitlines():
        console.print(Text.assemble(("  | ", "dim"), Text.from_ansi(line)), soft_wrap=True)


def _table(console: Console, columns: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> None:
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold", no_wrap=column != columns[-1])
    for row in rows:
        table.add_row(*map(Text, row))
    if table.rows:
        console.print()
        console.print(table)


def _condition_row(condition: Condition) -> tuple[str, ...]:
    age = figures.age(condition.last_transition_time) if condition.last_transition_time else ""
    return condition.type, condition.status, age, condition.reason, condition.message


def _link_row(link: LinkStatus) -> tuple[str, ...]:
    backend = f"{link.backend} through {link.transport}" if link.transport else link.backend
    return link.name, str(link.ready), str(link.world_size), backend, str(link.epoch)


def _measurements(verification: Verification) -> str:
    figures = (
        ("first collective {:,.1f} ms", verification.first_collective_seconds, 1e3),
        ("latency {:,.3f} ms", verification.latency_seconds, 1e3),
        ("bus bandwidth {:,.2f} GB/s", verification.bus_bandwidth, 1e-9),
    )
    measured = [text.format(value * scale) for text, value, scale in figures if value]
    transport = [f"transport {verification.transport}"] if verification.transport else []
    return ", ".join(measured + transport)
