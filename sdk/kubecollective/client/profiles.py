"""Has the coordinator record a profile, and merges the ranks' traces into one."""

from __future__ import annotations

import base64
import gzip
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from kubecollective.client import progress
from kubecollective.client.coordinator import CoordinatorClient
from kubecollective.errors import GroupUnavailable
from kubecollective_worker.contracts import websocket
from kubecollective_worker.contracts.progress import (
    MAX_PROFILE_PATIENCE,
    profile_refusal,
    profile_time_limit,
)

Event = dict[str, Any]

_DEFAULT_RANKS = 8


class Profile:
    """Some steps of some ranks, as torch's profiler recorded them."""

    def __init__(self, role: str, traces: Mapping[int, bytes]) -> None:
        self.role = role
        self.ranks = tuple(sorted(traces))
        self._traces = traces

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one trace that Perfetto opens. It is compressed if the name ends in `.gz`."""
        opener: Any = gzip.open if os.fspath(path).endswith(".gz") else open
        with opener(path, "wt", encoding="utf-8") as file:
            file.write('{"displayTimeUnit": "ms", "traceEvents": [')
            for index, event in enumerate(self._events()):
                file.write(("," if index else "") + "\n" + json.dumps(event))
            file.write("\n]}\n")

    def __repr__(self) -> str:
        return f"<Profile of role {self.role}, ranks {list(self.ranks)}>"

    def _events(self) -> Iterator[Event]:
        """Only one rank's trace is in memory at a time."""
        ids: dict[object, int] = {}
        origin = None
        for rank in self.ranks:
            text = gzip.decompress(self._traces[rank]).decode(errors="replace")
            trace = json.loads(text, strict=False)
            base = trace.get("baseTimeNanoseconds", 0)
            origin = base if origin is None else origin
            yield from _of_rank(rank, trace["traceEvents"], (base - origin) / 1000, ids)


def record(
    coordinator: CoordinatorClient, role: str, seconds: float, ranks: Iterable[int] | None
) -> Profile:
    """By default it records the straggler, if there is one, and the lowest ranks."""
    running = progress.read(coordinator, role)
    if not running:
        raise GroupUnavailable(f"role {role} is not running yet")
    usual = [each.rank for each in sorted(running, key=lambda each: not each.straggler)]
    chosen = sorted(set(usual[:_DEFAULT_RANKS] if ranks is None else ranks))
    if refusal := profile_refusal(seconds, chosen, len(running)):
        raise ValueError(refusal)
    answer = coordinator.request(
        "POST",
        websocket.PROFILE_PATH,
        role,
        profile_time_limit(seconds, MAX_PROFILE_PATIENCE),
        {"seconds": seconds, "ranks": ",".join(map(str, chosen))},
    )
    return Profile(role, {int(n): base64.b64decode(each) for n, each in answer["traces"].items()})


def _of_rank(
    rank: int, events: list[Event], shift: float, ids: dict[object, int]
) -> Iterator[Event]:
    """Give the rank's processes, threads and flows numbers of their own: pods reuse them."""

    def own_id(*key: object) -> int:
        return ids.setdefault((rank, *key), len(ids) + 1)

    # Names such as "Spans" hold only the profiler's own start and end.
    used = {e["pid"] for e in events if e["ph"] != "M" and isinstance(e.get("pid"), int)}
    labels = {e["pid"]: e["args"]["labels"] for e in events if e.get("name") == "process_labels"}
    for pid in sorted(used, reverse=True):
        name = f"rank {rank} {labels.get(pid, '')}".strip()
        yield {"ph": "M", "name": "process_name", "pid": own_id(pid), "args": {"name": name}}
    for event in events:
        pid = event.get("pid")
        if pid not in used or (event["ph"] == "M" and event["name"].startswith("process_")):
            continue
        event["pid"], event["tid"] = own_id(pid), own_id(pid, event.get("tid"))
        if "ts" in event:
            event["ts"] = round(event["ts"] + shift, 3)
        if isinstance(event.get("id"), int):
            event["id"] = own_id("flow", event["id"])
        yield event
