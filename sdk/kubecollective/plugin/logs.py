"""`kubectl collective logs`: the ranks' lines from all worker pods, without Ray's own output."""

from __future__ import annotations

import json
import queue
import re
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from kubecollective.api import GROUP_LABEL, MAX_RANKS, ROLE_LABEL, CollectiveGroup
from kubecollective.client import readiness
from kubecollective.client.cluster_resource import ClusterResource
from kubecollective.client.kube_client import ApiError
from kubecollective.client.output import RANK_LOG_LINE
from kubecollective.errors import Error
from kubecollective.plugin import saved_logs
from kubecollective_worker.contracts.saved_logs import ATTEMPT_HEADING

_CONTAINER = "worker"
_POLL_SECONDS = 1.0


@dataclass(frozen=True)
class LogOptions:
    role: str
    #: Empty for all ranks.
    ranks: frozenset[int]
    follow: bool
    tail: int | None
    #: Read the saved logs, even if there are pods.
    saved: bool = False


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


@dataclass(frozen=True)
class _AttemptStart:
    """The lines that follow are of this attempt."""

    role: str
    epoch: int
    where: str


_Entry = LogLine | _AttemptStart


def check_ranks(group: CollectiveGroup, options: LogOptions) -> None:
    roles = (role for role in group.spec.workers if options.role in ("", role.role))
    # An elastic role may have been larger.
    size = max(MAX_RANKS if role.min_replicas else role.world_size for role in roles)
    if max(options.ranks, default=0) >= size:
        raise Error(f"there is no rank {max(options.ranks)}: the ranks are 0 to {size - 1}")


def show(
    resource: ClusterResource, group: CollectiveGroup, options: LogOptions, as_json: bool
) -> None:
    show_role = len(group.spec.workers) > 1 and not options.role
    read = _saved_lines if options.saved else _follow if options.follow else _existing_lines
    for entry in read(resource, group, options):
        if isinstance(entry, LogLine):
            print(entry.render(show_role, as_json), flush=options.follow)
        else:
            sys.stdout.flush()
            attempt = saved_logs.describe_attempt(group, entry.role, entry.epoch)
            print(f"--- {attempt}, {entry.where} ---", file=sys.stderr)


def _existing_lines(
    resource: ClusterResource, group: CollectiveGroup, options: LogOptions
) -> Iterator[_Entry]:
    sources = _container_logs(resource, group, options)
    if not sources:
        yield from _saved_lines(resource, group, options)
    for source in sources:
        yield from _read(resource, source, options, options.tail)


def _follow(
    resource: ClusterResource, group: CollectiveGroup, options: LogOptions
) -> Iterator[_Entry]:
    """Yield lines until the group ends, also from new pods and restarted containers."""
    lines: queue.Queue[_Entry] = queue.Queue(10_000)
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
        yield from _saved_lines(resource, group, options)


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
        keeps_ranks = not group.spec.chooses_members(group.spec.role(role))
        if options.ranks and name in first_ranks and keeps_ranks:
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
) -> Iterator[_Entry]:
    query = {"container": _CONTAINER, "follow": options.follow}
    path = resource.kube.path("pods", source.pod, "log")
    try:
        for data in resource.kube.stream_lines(
            path, query | ({} if tail is None else {"tailLines": tail})
        ):
            line = data.decode(errors="replace").removesuffix("\n")
            if heading := ATTEMPT_HEADING.fullmatch(line):
                yield _AttemptStart(source.role, int(heading[1]), f"in pod {source.pod}")
            matched = RANK_LOG_LINE.fullmatch(line)
            if matched and (not options.ranks or int(matched[1]) in options.ranks):
                yield LogLine(source.role, int(matched[1]), source.pod, matched[2])
    except ApiError as error:
        if error.status in (401, 403) and not options.follow:
            raise
        # One dead node must not hide the other pods' logs.
        print(f"warning: the log of pod {source.pod} is missing or cut: {error}", file=sys.stderr)


def _saved_lines(
    resource: ClusterResource, group: CollectiveGroup, options: LogOptions
) -> Iterator[_Entry]:
    """Yield the end of each ended attempt's output, with the rank that failed first."""
    found = False
    for saved, logs in saved_logs.read(resource, group, options.role):
        found = True
        yield _AttemptStart(saved.role, saved.epoch, "the end of its output")
        for log in logs:
            if not options.ranks or log.rank in options.ranks:
                lines = re.split(r"\r\n|\r|\n", log.text.rstrip("\r\n"))
                first = 0 if options.tail is None else max(len(lines) - options.tail, 0)
                yield from (LogLine(saved.role, log.rank, log.pod, text) for text in lines[first:])
    if not found:
        yield from _last_failures_lines(group, options)


def _last_failures_lines(group: CollectiveGroup, options: LogOptions) -> Iterator[LogLine]:
    """Yield the failed rank's log tail from the status, for a group that has no saved log."""
    name, failure = group.metadata.name, group.status.last_failure
    if options.saved and group.status.completion_time is None:
        raise Error(f"group {name} has no saved log: one is saved when a job's attempt ends")
    if group.status.completion_time is None:
        raise Error(f"no worker of group {name} is running: {readiness.describe_progress(group)}")
    print(
        f"Group {name} has no saved log to show. To keep its pods and their logs for a while, set "
        "spec.releaseAfterFinishedSeconds.",
        file=sys.stderr,
    )
    if not failure or failure.rank is None or options.role not in ("", failure.role):
        return
    if not options.ranks or failure.rank in options.ranks:
        for text in failure.log_tail.splitlines():
            yield LogLine(failure.role or "", failure.rank, failure.pod or "", text)
