"""`logs`: the ranks' lines from all the worker pods' logs, without Ray's own chatter."""

from __future__ import annotations

import json
import queue
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from kubecollective.api import GROUP_LABEL, ROLE_LABEL, CollectiveGroup
from kubecollective.client import readiness
from kubecollective.client.cluster import ApiError
from kubecollective.client.output import MARKED_LINE
from kubecollective.client.resource import Resource
from kubecollective.errors import Error

_CONTAINER = "worker"
_LOOK_SECONDS = 1.0


@dataclass(frozen=True)
class Choice:
    role: str
    #: Empty for all.
    ranks: frozenset[int]
    follow: bool
    tail: int | None


@dataclass(frozen=True)
class _Source:
    """One life of one pod's container."""

    role: str
    pod: str
    restarts: int


@dataclass(frozen=True)
class Line:
    role: str
    rank: int
    pod: str
    text: str

    def render(self, name_role: bool, as_json: bool) -> str:
        mark = f"[{self.role} rank {self.rank}]" if name_role else f"[rank {self.rank}]"
        return json.dumps(vars(self)) if as_json else f"{mark} {self.text}"


def show(resource: Resource, group: CollectiveGroup, choice: Choice, as_json: bool) -> None:
    size = max(role.world_size for role in group.spec.workers if choice.role in ("", role.role))
    if max(choice.ranks, default=0) >= size:
        raise Error(f"there is no rank {max(choice.ranks)}: the ranks are 0 to {size - 1}")
    name_role = len(group.spec.workers) > 1 and not choice.role
    for line in (_follow if choice.follow else _so_far)(resource, group, choice):
        print(line.render(name_role, as_json), flush=choice.follow)


def _so_far(resource: Resource, group: CollectiveGroup, choice: Choice) -> Iterator[Line]:
    sources = _sources(resource, group, choice)
    if not sources:
        yield from _last_words(group, choice)
    for source in sources:
        yield from _read(resource, source, choice, choice.tail)


def _follow(resource: Resource, group: CollectiveGroup, choice: Choice) -> Iterator[Line]:
    """Pods that come later, and containers that restart, are followed too."""
    lines: queue.Queue[Line] = queue.Queue(10_000)
    readers: dict[_Source, threading.Thread] = {}

    def copy(source: _Source, tail: int | None) -> None:
        for line in _read(resource, source, choice, tail):
            lines.put(line)

    tail, over = choice.tail, False
    while True:
        for source in _sources(resource, group, choice):
            if source not in readers:
                readers[source] = threading.Thread(target=copy, args=(source, tail), daemon=True)
                readers[source].start()
        tail = None
        next_look, quiet = time.monotonic() + _LOOK_SECONDS, True
        while (left := next_look - time.monotonic()) > 0:
            try:
                yield lines.get(timeout=left)
            except queue.Empty:
                break
            quiet = False
        # A finished job may keep its pods, and their logs then never end.
        if over and quiet:
            break
        try:
            group = resource.read()
            over = group.status.completion_time is not None
        except ApiError as error:
            if error.status != 404:
                raise
            over = True
    if not readers:
        yield from _last_words(group, choice)


def _sources(resource: Resource, group: CollectiveGroup, choice: Choice) -> list[_Source]:
    """In the order of their ranks."""
    role_selector = f"{ROLE_LABEL}={choice.role}" if choice.role else ROLE_LABEL
    pods = resource.cluster.request(
        "GET",
        resource.cluster.path("pods"),
        {"labelSelector": f"{GROUP_LABEL}={resource.name},{role_selector}"},
    )["items"]
    first_ranks = {pod.name: pod.first_rank for role in group.status.workers for pod in role.pods}
    ranks_per_pod = {role.role: role.ranks for role in group.spec.workers}
    sources = []
    for pod in pods:
        name, role = pod["metadata"]["name"], pod["metadata"]["labels"][ROLE_LABEL]
        if role not in ranks_per_pod:
            continue
        if choice.ranks and name in first_ranks:
            held = range(first_ranks[name], first_ranks[name] + ranks_per_pod[role])
            if choice.ranks.isdisjoint(held):
                continue
        sources += [
            _Source(role, name, container["restartCount"])
            for container in pod["status"].get("containerStatuses", ())
            if container["name"] == _CONTAINER and "waiting" not in container["state"]
        ]
    return sorted(sources, key=lambda source: (source.role, first_ranks.get(source.pod, 0)))


def _read(resource: Resource, source: _Source, choice: Choice, tail: int | None) -> Iterator[Line]:
    query = {"container": _CONTAINER, "follow": choice.follow}
    path = resource.cluster.path("pods", source.pod, "log")
    try:
        for data in resource.cluster.lines(
            path, query | ({} if tail is None else {"tailLines": tail})
        ):
            marked = MARKED_LINE.fullmatch(data.decode(errors="replace").removesuffix("\n"))
            if marked and (not choice.ranks or int(marked[1]) in choice.ranks):
                yield Line(source.role, int(marked[1]), source.pod, marked[2])
    except ApiError as error:
        if error.status in (401, 403) and not choice.follow:
            raise
        # One dead node must not hide the other pods' logs.
        print(f"warning: the log of pod {source.pod} is missing or cut: {error}", file=sys.stderr)


def _last_words(group: CollectiveGroup, choice: Choice) -> Iterator[Line]:
    """Status keeps the end of the failed rank's log for when its pod is gone."""
    name, failure = group.metadata.name, group.status.last_failure
    if group.status.completion_time is None:
        raise Error(f"no worker of group {name} is running: {readiness.progress(group)}")
    print(
        f"The pods of group {name} are gone, and their logs with them. To keep them for a while, "
        "set spec.releaseAfterFinishedSeconds.",
        file=sys.stderr,
    )
    if not failure or failure.rank is None or choice.role not in ("", failure.role):
        return
    if not choice.ranks or failure.rank in choice.ranks:
        for text in failure.log_tail.splitlines():
            yield Line(failure.role or "", failure.rank, failure.pod or "", text)
