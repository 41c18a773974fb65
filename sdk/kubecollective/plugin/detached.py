"""A detached run from the plugin: starts it, shows its output, stops it, and says how it ended."""

from __future__ import annotations

import collections
import contextlib
import inspect
import shlex
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import urlencode

from kubecollective.api import CollectiveGroup, DetachedRun
from kubecollective.api.times import seconds
from kubecollective.client.call_queue import CallQueue
from kubecollective.client.cluster_resource import ClusterResource
from kubecollective.client.coordinator import CallTransport, CoordinatorClient
from kubecollective.client.group_resource import GroupResource, poll_ticks
from kubecollective.client.output import LineBuffer
from kubecollective.client.stream import Stream
from kubecollective.errors import Error, GroupUnavailable
from kubecollective.plugin import figures
from kubecollective.plugin.logs import LogLine, LogOptions
from kubecollective.plugin.options import EXIT_TIMED_OUT
from kubecollective.plugin.run import Run
from kubecollective_worker.contracts import runs, websocket
from kubecollective_worker.contracts.runs import RunReport, RunState

_ANSWER_SECONDS = 30.0
#: The ranks take up to their grace period to stop, and a blocked one is then replaced.
_STOP_SECONDS = 120.0
#: How long `start` waits for the operator. `logs` finds a run by the status.
_STATUS_SECONDS = 5.0
_PHRASES = {
    RunState.QUEUED.value: "has waited for {} behind other calls, or for the ranks",
    RunState.RUNNING.value: "has been running for {}",
    RunState.SUCCEEDED.value: "succeeded after {}",
    RunState.FAILED.value: "failed after {}",
    RunState.TIMED_OUT.value: "timed out after {}",
    RunState.STOPPED.value: "was stopped after {}",
    RunState.LOST.value: "was lost after {}",
}


def start(resource: GroupResource, run: Run) -> None:
    """Hand a run to the coordinator. One of an earlier release lacks the route, and refuses."""
    query = {"role": run.role, "id": run.id, "command": command_line(run.command)}
    path = f"{runs.START_PATH}?{urlencode(query)}"
    with contextlib.closing(
        CallTransport(CoordinatorClient(resource), run.role, "", path)
    ) as transport:
        CallQueue(transport, None, None).run(run.pack())
    with contextlib.suppress(Error):
        for _ in poll_ticks(_STATUS_SECONDS):
            if any(each.id == run.id for each in resource.read().status.runs or ()):
                break


def command_line(command: Sequence[str]) -> str:
    """A command as one short line, which is safe to print on other people's terminals."""
    line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in shlex.join(command))
    return line if len(line) <= runs.MAX_COMMAND else line[: runs.MAX_COMMAND - 3] + "..."


def of_role(group: CollectiveGroup, role: str) -> list[DetachedRun]:
    """The runs in the status, of one role or, for "", of all."""
    return [run for run in group.status.runs or () if role in ("", run.role)]


def stop(resource: GroupResource, group: CollectiveGroup, role: str) -> DetachedRun:
    """Stop a run, and return it. One that has ended stays as it is."""
    run = _latest(group, role)
    if _has_coordinator(group) and (run or role or len(group.spec.workers) == 1):
        chosen = run.role if run else role
        answer = CoordinatorClient(resource).request("POST", runs.STOP_PATH, chosen, _STOP_SECONDS)
        run = _from_json(answer["run"]) or run
    if run is None:
        advice = ". To stop a job, delete it or set spec.suspend" if group.spec.is_job else ""
        raise Error(f"group {resource.name} has no detached run{advice}")
    return run


def is_shown(resource: GroupResource, group: CollectiveGroup, options: LogOptions) -> bool:
    """Whether `logs` shows a run: to follow it, or because there are no pods' logs to print."""
    has_pod_logs = isinstance(resource, ClusterResource) and _has_coordinator(group)
    return bool(of_role(group, options.role)) and (options.follow or not has_pod_logs)


def show(
    resource: GroupResource, group: CollectiveGroup, options: LogOptions, as_json: bool
) -> int:
    """Print a run's output and its state, and return the exit code of `logs`."""
    stored = _latest(group, options.role)
    assert stored
    printer = _Printer(group, stored.role, options, as_json)
    run = None
    if _has_coordinator(group):
        run = _print_output(
            _messages(resource, stored.role, options.follow), printer, options.follow
        )
    if run is None:
        run = stored
        if run.log_tail and run.rank is not None:
            printer.add(run.rank, run.log_tail.encode())
            printer.flush(unfinished_lines=True)
        say("The run's full output is gone with its coordinator.")
    say(describe(run))
    if not options.follow:
        return 0
    if stored.completion_time and isinstance(resource, ClusterResource):
        say("To follow what the ranks print from now on, add --pods.")
    if run.exit_code is not None:
        return run.exit_code
    return EXIT_TIMED_OUT if run.state == RunState.TIMED_OUT else 1


def describe(run: DetachedRun) -> str:
    """A run's state, as a sentence."""
    length = (seconds(run.completion_time) or time.time()) - seconds(run.start_time)
    took = f"{max(length, 0):.0f} s" if length < 100 else figures.duration(length)
    phrase = _PHRASES[run.state].format(took) if run.state in _PHRASES else f"is {run.state}"
    when = f", {figures.age(run.completion_time)} ago" if run.completion_time else ""
    why = f": {run.message.rstrip('.')}" if run.message else ""
    return f"The detached run of `{run.command}` {phrase}{when}{why}."


def say(text: str) -> None:
    sys.stdout.flush()
    print(text, file=sys.stderr)


def _latest(group: CollectiveGroup, role: str) -> DetachedRun | None:
    """The role's run in the status. With no role: the unfinished one, or else the last to end."""
    found = of_role(group, role)
    if len(unfinished := [run.role for run in found if not run.completion_time]) > 1:
        raise Error(f"the roles {', '.join(unfinished)} have detached runs: choose one with --role")
    return max(found, key=lambda run: seconds(run.completion_time) or float("inf"), default=None)


def _has_coordinator(group: CollectiveGroup) -> bool:
    """Connecting to an idle group that has none would bring its pods back."""
    coordinator = group.status.coordinator
    return bool(coordinator and coordinator.instance) and not group.status.condition("Suspended")


def _from_json(fields: Mapping[str, Any] | None) -> DetachedRun | None:
    if fields is None:
        return None
    known = inspect.signature(RunReport).parameters
    return DetachedRun.from_report(RunReport(**{k: v for k, v in fields.items() if k in known}))


def _messages(
    resource: GroupResource, role: str, follow: bool
) -> Iterator[websocket.WebSocketMessage]:
    def handshake(stream: Stream) -> Stream:
        query = {"role": role} | ({"follow": "1"} if follow else {})
        stream.upgrade(f"{runs.OUTPUT_PATH}?{urlencode(query)}", _ANSWER_SECONDS)
        return stream

    try:
        stream = CoordinatorClient(resource).connect(handshake, _ANSWER_SECONDS, allow_stalled=True)
    except (GroupUnavailable, TimeoutError) as error:
        raise GroupUnavailable(f"{error}. With --pods, `logs` needs no coordinator") from None
    with contextlib.closing(stream):
        while True:
            try:
                data = stream.receive(_ANSWER_SECONDS)
            except OSError as error:
                raise GroupUnavailable(
                    f"the connection to the coordinator was lost ({error}). That does not stop the "
                    "run: repeat this command to see how it stands"
                ) from None
            yield websocket.decode(data)


def _print_output(
    messages: Iterable[websocket.WebSocketMessage], printer: _Printer, follow: bool
) -> DetachedRun | None:
    """Return the run as it is after the last line, or None if the coordinator has none."""
    run = None
    for message in messages:
        if message.type == websocket.OUTPUTS:
            if message.fields["gap"]:
                printer.gap()
            for rank, data in websocket.decode_output(message):
                printer.add(rank, data)
        elif message.type == runs.RUN:
            is_first, run = run is None, _from_json(message.fields["run"])
            if not (follow and run) or run.completion_time:
                break
            printer.flush(unfinished_lines=False)
            if is_first:
                say(f"{describe(run)} Ctrl-C does not stop it.")
    printer.flush(unfinished_lines=True)
    return run


class _Printer:
    """Prints a run's lines as `logs` prints a pod's. `--tail` applies until the first `flush`."""

    def __init__(
        self, group: CollectiveGroup, role: str, options: LogOptions, as_json: bool
    ) -> None:
        self._role, self._ranks, self._as_json = role, options.ranks, as_json
        size = group.spec.role(role).ranks
        pods = (pod for each in group.status.workers if each.role == role for pod in each.pods)
        self._pods = {pod.first_rank + i: pod.name for pod in pods for i in range(size)}
        self._lines = LineBuffer(self._on_line)
        self._earlier: collections.deque[tuple[int, str]] | None = (
            None if options.tail is None else collections.deque(maxlen=options.tail)
        )

    def add(self, rank: int, data: bytes) -> None:
        if not self._ranks or rank in self._ranks:
            self._lines.add(rank, data)

    def gap(self) -> None:
        self._lines.finish()
        if self._earlier is None:
            say("Some output is left out here. The pods' logs have it.")

    def flush(self, unfinished_lines: bool) -> None:
        if unfinished_lines:
            self._lines.finish()
        earlier, self._earlier = self._earlier, None
        for rank, line in earlier or ():
            self._print(rank, line)
        sys.stdout.flush()

    def _on_line(self, rank: int, line: str) -> None:
        if self._earlier is None:
            self._print(rank, line)
        else:
            self._earlier.append((rank, line))

    def _print(self, rank: int, line: str) -> None:
        entry = LogLine(self._role, rank, self._pods.get(rank, ""), line.rstrip("\r\n"))
        is_progress_bar = line.endswith("\r") and sys.stdout.isatty() and not self._as_json
        print(entry.render(False, self._as_json), end="\r" if is_progress_bar else "\n")
