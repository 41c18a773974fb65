"""`stacks`: where every rank is. In a hang most ranks are at one line, and the rest are why."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rich.console import Console
from rich.text import Text

from kubecollective_worker.contracts.ranks import name_ranks

_PODS_NAMED = 4


@dataclass
class Place:
    role: str
    stack: str
    ranks: list[int] = field(default_factory=list)
    pods: list[str] = field(default_factory=list)


def group_equal(stacks: Iterable[Mapping[str, Any]]) -> list[Place]:
    """The rarest place comes last, where the eye is when the output ends."""
    places: dict[tuple[str, str], Place] = {}
    for entry in sorted(stacks, key=lambda entry: (entry["role"], entry["rank"])):
        key = (entry["role"], entry["stack"])
        place = places.setdefault(key, Place(*key))
        place.ranks.append(entry["rank"])
        if entry["pod"] not in place.pods:
            place.pods.append(entry["pod"])
    return sorted(places.values(), key=lambda place: (place.role, -len(place.ranks)))


def show(places: list[Place], console: Console) -> None:
    if not places:
        console.print("No rank is running.")
    for place in places:
        few = len(place.pods) <= _PODS_NAMED
        pods = ", ".join(place.pods) if few else f"{len(place.pods)} pods"
        title = f"{place.role}: {name_ranks(place.ranks)}"
        console.print(Text.assemble((title, "bold"), (f"  in {pods}", "dim")), soft_wrap=True)
        console.print(Text(place.stack.rstrip() + "\n"), soft_wrap=True)
