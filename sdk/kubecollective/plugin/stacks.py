"""`kubectl collective stacks`: prints every rank's Python stack.

In a hang most ranks have the same stack, and the few that differ are the cause.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rich.console import Console
from rich.text import Text

from kubecollective_worker.contracts.ranks import name_ranks

_MAX_PODS_LISTED = 4


@dataclass
class StackGroup:
    """The ranks of one role that have the same stack."""

    role: str
    stack: str
    ranks: list[int] = field(default_factory=list)
    pods: list[str] = field(default_factory=list)


def group_by_stack(stacks: Iterable[Mapping[str, Any]]) -> list[StackGroup]:
    """Group the ranks by stack. The smallest group is last, so that it stays on the screen."""
    groups: dict[tuple[str, str], StackGroup] = {}
    for entry in sorted(stacks, key=lambda entry: (entry["role"], entry["rank"])):
        key = (entry["role"], entry["stack"])
        group = groups.setdefault(key, StackGroup(*key))
        group.ranks.append(entry["rank"])
        if entry["pod"] not in group.pods[-1:]:  # A pod's ranks are consecutive.
            group.pods.append(entry["pod"])
    return sorted(groups.values(), key=lambda group: (group.role, -len(group.ranks)))


def show(groups: list[StackGroup], console: Console) -> None:
    if not groups:
        console.print("No rank is running.")
    for group in groups:
        few = len(group.pods) <= _MAX_PODS_LISTED
        pods = ", ".join(group.pods) if few else f"{len(group.pods)} pods"
        title = f"{group.role}: {name_ranks(group.ranks)}"
        console.print(Text.assemble((title, "bold"), (f"  in {pods}", "dim")), soft_wrap=True)
        console.print(Text(group.stack.rstrip() + "\n"), soft_wrap=True)
