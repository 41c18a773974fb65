"""`kubectl collective logs`: the ranks' lines from all worker pods, without Ray's own output."""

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
from kubecollective.client.cluster_resource import ClusterResource
from kubecollective.client.kube_client import ApiError
from kubecollective.client.output import RANK_LOG_LINE
from kubecollective.errors import Error

_CONTAINER = "worker"
_POLL_SECONDS = 1.0


@dataclass(frozen=True)
class LogOptions:
    role: str
    #: Empty for all ranks.
    ranks: frozenset[int]
    follow: bool
    tail: int | None


@dataclass(frozen=True)
class _ContainerLog:
    """The log of a worker container. Each restart of the container starts a new one."""

    role: str
    pod: str
    restarts: int


@dataclass(frozen=True)
class LogLine:
    role: str
    rank: int
    pod: str
    text: str

    def render(self, show_role: bool, as_json: bool) -> str:
        prefix = f"[{self.role} rank {self.rank}]" if show_role else f"[rank {self.rank}]"
        return json.dumps(vars(self)) if as_json else f"{prefix} {self.text}"


def show(
    resource: ClusterResource, group: CollectiveGroup, options: LogOptions, as_json: bool
) -> None:
    size = max(role.world_size for role in group.spec.workers if options.role in ("", role.role))
    if max(options.ranks, default=0) >= size:
        raise Error(f"there is no rank {max(options.ranks)}: the ranks are 0 to {size - 1}")
    show_role = len(group.spec.workers) > 1 and not options.role
    for line in (_follow if options.follow else _existing_lines)(resource, group, options):
        print(line.render(show_role, as_json), flush=options.follow)


def _existing_lines(
    resource: ClusterResource, group: CollectiveGroup, options: LogOptions
) -> Iterator[LogLine]:
    sources = _container_logs(resource, group, options)
    if not sources:
        yield from _saved_log_tail(group, options)
    for source in sources:
        yield from _read(resource, source, options, options.tail)


def _follow(
    resource: ClusterResource, group: CollectiveGroup, options: LogOptions
) -> Iterator[LogLine]:
    """Yield lines until the group ends, also from new pods and restarted containers."""
    lines: queue.Queue[LogLine] = queue.Queue(10_000)
    readers: dict[_ContainerLog, threading.Thread] = {}

    def copy(source: _ContainerLog, tail: int | None) -> None:
        for line in _read(resource, source, options, tail):
            lines.put(line)

    tail, finished = options.tail, False
    while True:
        for source in _container_logs(resource, group, options):
            if source not in readers:
                readers[source] = threading.Thread(target=copy, args=(source, tail), daemon=True)
                readers[source].start()
        tail = None
        next_poll, drained = time.monotonic() + _POLL_SECONDS, True
        while (left := next_poll - time.monotonic()) > 0:
            try:
                yield lines.get(timeout=left)
            except queue.Empty:
                break
            drained = False
        # A finished job may keep its pods, and their logs then never end.
        if finished and drained:
            break
        try:
            group = resource.read()
            finished = group.status.completion_time is not None
        except ApiError as error:
            if error.status != 404:
                raise
            finished = True
    if not readers:
        yield from _saved_log_tail(group, options)


def _container_logs(
    resource: ClusterResource, group: CollectiveGroup, options: LogOptions
) -> list[_ContainerLog]:
    """Return the logs that can hold the chosen ranks' lines, in rank order."""
    role_selector = f"{ROLE_LABEL}={options.role}" if options.role else ROLE_LABEL
    pods = resource.kube.request(
        "GET",
        resource.kube.path("pods"),
        {"labelSelector": f"{GROUP_LABEL}={resource.name},{role_selector}"},
    )["items"]
    first_ranks = {pod.name: pod.first_rank for role in group.status.workers for pod in role.pods}
    ranks_per_pod = {role.role: role.ranks for role in group.spec.workers}
    sources = []
    for pod in pods:
        name, role = pod["metadata"]["name"], pod["metadata"]["labels"][ROLE_LABEL]
        if role not in ranks_per_pod:
            continue
        if options.ranks and name in first_ranks:
            pod_ranks = range(first_ranks[name], first_ranks[name] + ranks_per_pod[role])
            if options.ranks.isdisjoint(pod_ranks):
                continue
        sources += [
            _ContainerLog(role, name, container["restartCount"])
            for container in pod["status"].get("containerStatuses", ())
            if container["name"] == _CONTAINER and "waiting" not in container["state"]
        ]
    return sorted(sources, key=lambda source: (source.role, first_ranks.get(source.pod, 0)))


def _read(
    resource: ClusterResource, source: _ContainerLog, options: LogOptions, tail: int | None
) -> Iterator[LogLine]:
    query = {"container": _CONTAINER, "follow": options.follow}
    path = resource.kube.path("pods", source.pod, "log")
    try:
        for data in resource.kube.stream_lines(
            path, query | ({} if tail is None else {"tailLines": tail})
        ):
            matched = RANK_LOG_LINE.fullmatch(data.decode(errors="replace").removesuffix("\n"))
            if matched and (not options.ranks or int(matched[1]) in options.ranks):
                yield LogLine(source.role, int(matched[1]), source.pod, matched[2])
    except ApiError as error:
        if error.status in (401, 403) and not options.follow:
            raise
        # One dead node must not hide the other pods' logs.
        print(f"warning: the log of pod {source.pod} is missing or cut: {error}", file=sys.stderr)


def _saved_log_tail(group: CollectiveGroup, options: LogOptions) -> Iterator[LogLine]:
    """Yield the failed rank's log tail from the status, for a group whose pods are gone."""
    name, failure = group.metadata.name, group.status.last_failure
    if group.status.completion_time is None:
        raise Error(f"no worker of group {name} is running: {readiness.describe_progress(group)}")
    print(
        f"The pods of group {name} are gone, and their logs with them. To keep them for a while, "
        "set spec.releaseAfterFinishedSeconds.",
        file=sys.stderr,
    )
    if not failure or failure.rank is None or options.role not in ("", failure.role):
        return
    if not options.ranks or failure.rank in options.ranks:
        for text in failure.log_tail.splitlines():
            yield LogLine(failure.role or "", failure.rank, failure.pod or "", text)
