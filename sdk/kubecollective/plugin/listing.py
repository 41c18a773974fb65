"""`kubectl collective list`: one line for each group, with its training."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

from kubecollective.api import API_VERSION, PLURAL, CollectiveGroup, Progress
from kubecollective.client.kube_client import KubeClient
from kubecollective.plugin import figures

_NUMBERS = ("RANKS", "STEP", "STEP TIME", "GOODPUT", "RESTARTS", "AGE")


def read(kube: KubeClient, all_namespaces: bool) -> list[Any]:
    api = f"apis/{API_VERSION}"
    path = f"/{api}/{PLURAL}" if all_namespaces else kube.path(PLURAL, api=api)
    return list(kube.request("GET", path)["items"])


def show(documents: Sequence[Any], all_namespaces: bool, console: Console) -> None:
    first = 0 if all_namespaces else 1
    columns = ("NAMESPACE", "NAME", "PHASE", *_NUMBERS, "NOTE")
    console.print(figures.table(columns[first:], (_row(d)[first:] for d in documents), _NUMBERS))


def _row(document: Any) -> list[str | Text]:
    group = CollectiveGroup.model_validate(document)
    status, created = group.status, document["metadata"].get("creationTimestamp")
    progress = status.progress or Progress()
    return [
        group.metadata.namespace,
        group.metadata.name,
        figures.phase(group),
        f"{status.ready_ranks}/{status.world_size}",
        figures.count(progress.step),
        figures.duration(progress.step_seconds),
        figures.percent(progress.goodput_percent),
        str(status.restarts),
        figures.age(created) if created else "-",
        _note(group, progress),
    ]


def _note(group: CollectiveGroup, progress: Progress) -> Text:
    if progress.stall:
        return Text(f"no progress for {figures.age(progress.stall.since or '')}", "red")
    if slow := progress.straggler:
        return Text(f"rank {slow.rank} on {slow.node} is {slow.slowdown_percent}% slower", "red")
    ready = group.status.condition("Ready")
    return Text(ready.reason if ready and ready.status != "True" else "")
