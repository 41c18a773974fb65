"""The commands and their options. What each one does is in the module of its name."""

import json
import math
import re
import sys
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from kubecollective.api import CollectiveGroup
from kubecollective.client import readiness
from kubecollective.client.cluster import Cluster
from kubecollective.client.coordinator import WAIT_SECONDS, Coordinator
from kubecollective.client.local_resource import LocalResource
from kubecollective.client.resource import Resource
from kubecollective.client.stored import StoredGroup
from kubecollective.errors import Error
from kubecollective.plugin import check, local, logs, run, stacks, status, waiting
from kubecollective_worker.contracts import websocket

#: As timeout(1) has it.
_TIMED_OUT = 124
_SLOW_NODE = 3
_UNITS = {"h": 3600, "m": 60, "s": 1, "ms": 0.001, "": 1}
_DURATION_PART = r"(\d+(?:\.\d+)?)(h|ms|m|s|$)"


class Format(str, Enum):
    TEXT = "text"
    JSON = "json"


class Goal(str, Enum):
    READY = "Ready"
    SUCCEEDED = "Succeeded"


def seconds(text: str) -> float:
    """Read a duration as kubectl writes it, such as 90s or 1h30m. A bare number is seconds."""
    if not re.fullmatch(f"(?:{_DURATION_PART})+", text):
        raise typer.BadParameter(f"{text!r} is not a duration, such as 90s, 5m or 1h30m")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_DURATION_PART, text))


def _duration(meaning: str) -> Any:
    return typer.Option(parser=seconds, metavar="DURATION", help=meaning)


Name = Annotated[str, typer.Argument(metavar="NAME", help="The CollectiveGroup.")]
Namespace = Annotated[
    str | None, typer.Option("--namespace", "-n", help="Default: that of the context.")
]
KubeContext = Annotated[str | None, typer.Option("--context", help="The kubeconfig context.")]
Kubeconfig = Annotated[str | None, typer.Option("--kubeconfig", help="The kubeconfig file.")]
OutputFormat = Annotated[Format | None, typer.Option("--output", "-o", help="Default: text.")]
RoleName = Annotated[str | None, typer.Option("--role", help="Only this role.")]


@dataclass(frozen=True)
class _Options:
    """kubectl's own options, which may stand before the command or after it."""

    namespace: str | None
    context: str | None
    kubeconfig: str | None
    output: Format | None

    def open(self, cli: typer.Context, name: str) -> tuple[StoredGroup, bool]:
        """The group, and whether to print JSON."""
        outer: _Options = cli.obj
        place = (
            self.namespace or outer.namespace,
            self.context or outer.context,
            self.kubeconfig or outer.kubeconfig,
        )
        on_this_host = None if any(place) else LocalResource.from_environment(name)
        return on_this_host or Resource(Cluster(*place), name), self.as_json(cli)

    def as_json(self, cli: typer.Context) -> bool:
        return (self.output or cli.obj.output) is Format.JSON


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback()
def _root(
    cli: typer.Context,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: OutputFormat = None,
) -> None:
    """Look into collective groups, and run commands on them."""
    cli.obj = _Options(namespace, context, kubeconfig, output)


@app.command("status")
def _status(
    cli: typer.Context,
    name: Name,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: OutputFormat = None,
) -> None:
    """Show the conditions, the ranks by node, and what last broke the group."""
    resource, as_json = _Options(namespace, context, kubeconfig, output).open(cli, name)
    if as_json:
        _print_json(resource.document().get("status", {}))
    else:
        status.show(resource.read(), _console())


@app.command("wait")
def _wait(
    cli: typer.Context,
    name: Name,
    goal: Annotated[Goal, typer.Option("--for", case_sensitive=False)] = Goal.READY,
    timeout: Annotated[float | None, _duration("Default: as long as it takes.")] = None,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: OutputFormat = None,
) -> None:
    """Wait until the group is Ready, or its job has Succeeded. Ends at once if it fails."""
    resource, as_json = _Options(namespace, context, kubeconfig, output).open(cli, name)
    limit = math.inf if timeout is None else timeout
    group = waiting.wait(resource, goal.value, limit, _console(stderr=True))
    if as_json:
        _print_json(group.status.to_dict())
    else:
        print(f"{name} is {goal.value}: {group.status.world_size} ranks")


@app.command("logs")
def _logs(
    cli: typer.Context,
    name: Name,
    rank: Annotated[
        list[int] | None, typer.Option("--rank", "-r", min=0, help="Only this rank. Repeatable.")
    ] = None,
    role: RoleName = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until the group ends.")
    ] = False,
    tail: Annotated[
        int | None, typer.Option(min=0, help="Read only this many lines of each pod's past.")
    ] = None,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: OutputFormat = None,
) -> None:
    """Print the ranks' output."""
    resource, as_json = _Options(namespace, context, kubeconfig, output).open(cli, name)
    if not isinstance(resource, Resource):
        raise Error(f"group {name} is local: the process that started it gets its output")
    group = resource.read()
    choice = logs.Choice(_known_role(group, role), frozenset(rank or ()), follow, tail)
    logs.show(resource, group, choice, as_json)


@app.command("run")
def _run(
    cli: typer.Context,
    name: Name,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    role: Annotated[str | None, typer.Option(help="Needed if there are several.")] = None,
    folder: Annotated[
        Path, typer.Option(exists=True, file_okay=False, help="The folder to send.")
    ] = Path(),
    timeout: Annotated[float | None, _duration("Stop the command after this long.")] = None,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: OutputFormat = None,
) -> None:
    """Send the current folder, and run a command in it on every rank, as torchrun would."""
    resource, as_json = _Options(namespace, context, kubeconfig, output).open(cli, name)
    group = resource.read()
    chosen = _one_role(group, role)
    if not readiness.holds(group, "Ready") and not readiness.hopeless(group):
        print(f"Waiting for {name}: {readiness.progress(group)}", file=sys.stderr)
    raise typer.Exit(run.run(resource, chosen, command, folder, timeout or None, as_json))


@app.command("stacks")
def _stacks(
    cli: typer.Context,
    name: Name,
    role: RoleName = None,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: OutputFormat = None,
) -> None:
    """Show where each rank is now. Ranks at the same place are shown together."""
    resource, as_json = _Options(namespace, context, kubeconfig, output).open(cli, name)
    chosen = _known_role(resource.read(), role)
    answer = Coordinator(resource).request("GET", websocket.STACKS_PATH, chosen, timeout=30)
    places = stacks.group_equal(answer["stacks"])
    if as_json:
        _print_json([vars(place) for place in places])
    else:
        stacks.show(places, _console())


@app.command("check")
def _check(
    cli: typer.Context,
    name: Name,
    role: Annotated[str | None, typer.Option(help="Needed if there are several.")] = None,
    max_bytes: Annotated[
        int | None, typer.Option(min=4, help="The largest size. Default: 8 MiB, or 256 on GPUs.")
    ] = None,
    timeout: Annotated[float | None, _duration("Default: as long as it takes.")] = None,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: OutputFormat = None,
) -> None:
    """Measure the collectives and each node's links. Exits with 3 if a node stands out."""
    resource, as_json = _Options(namespace, context, kubeconfig, output).open(cli, name)
    result = check.measure(resource, _one_role(resource.read(), role), max_bytes, timeout or None)
    if as_json:
        _print_json(result.to_json())
    else:
        check.show(result, _console())
    raise typer.Exit(_SLOW_NODE if result.survey.slow else 0)


@app.command("reset")
def _reset(
    cli: typer.Context,
    name: Name,
    role: RoleName = None,
    timeout: Annotated[float | None, _duration("Default: 15m.")] = None,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: OutputFormat = None,
) -> None:
    """Give the ranks fresh processes on the same pods. Their state is lost."""
    resource, as_json = _Options(namespace, context, kubeconfig, output).open(cli, name)
    chosen = _known_role(resource.read(), role)
    answer = Coordinator(resource).request(
        "POST", websocket.RESET_PATH, chosen, timeout or WAIT_SECONDS
    )
    if as_json:
        _print_json(answer)
    else:
        print(f"{name} is Ready in epoch {answer['epoch']}")


@app.command("local")
def _local(
    cli: typer.Context,
    file: Annotated[
        typer.FileBinaryRead,
        typer.Option("--filename", "-f", help="The manifest, or - for standard input."),
    ],
    output: OutputFormat = None,
) -> None:
    """Run a group on this host, with no Kubernetes, until its job ends or you press Ctrl-C."""
    as_json = _Options(None, None, None, output).as_json(cli)
    local.run(file, as_json, _console(stderr=True))


def _known_role(group: CollectiveGroup, role: str | None) -> str:
    if role and all(worker.role != role for worker in group.spec.workers):
        raise Error(f"group {group.metadata.name} has no role {role!r}, only {_roles(group)}")
    return role or ""


def _one_role(group: CollectiveGroup, role: str | None) -> str:
    if not role and len(group.spec.workers) > 1:
        name = group.metadata.name
        raise Error(f"group {name} has the roles {_roles(group)}: choose one with --role")
    return _known_role(group, role) or group.spec.workers[0].role


def _roles(group: CollectiveGroup) -> str:
    return ", ".join(worker.role for worker in group.spec.workers)


def _console(stderr: bool = False) -> Console:
    """Nothing that a user wrote is read as markup, and nothing is wrapped for a pipe."""
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    width = None if is_terminal else 10_000
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def _print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def as_kubectl_reads(arguments: list[str]) -> list[str]:
    """To kubectl, `-n=a` is `-n a`. To Typer, the value would be "=a"."""
    ours = arguments.index("--") if "--" in arguments else len(arguments)
    joined = [re.sub(r"^(-[a-z])=(?=.)", r"\1", argument) for argument in arguments[:ours]]
    return joined + arguments[ours:]


def main() -> None:
    try:
        app(as_kubectl_reads(sys.argv[1:]), prog_name="kubectl collective")
    except (Error, OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(_TIMED_OUT if isinstance(error, TimeoutError) else 1)
