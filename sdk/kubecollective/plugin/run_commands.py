"""The commands that run a program on a warm group and follow it: `run`, `logs` and `stop`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from kubecollective.errors import Error
from kubecollective.plugin.options import (
    GlobalOptions,
    Kubeconfig,
    KubeContext,
    Name,
    Namespace,
    OutputFormat,
    RoleName,
    SingleRole,
    checked_role,
    duration_option,
    print_json,
    required_role,
)


def add_to(app: typer.Typer) -> None:
    for command in (_logs, _run, _stop):
        app.command(command.__name__.lstrip("_"))(command)


def _logs(
    cli: typer.Context,
    name: Name,
    rank: Annotated[
        list[int] | None, typer.Option("--rank", "-r", min=0, help="Only this rank. Repeatable.")
    ] = None,
    role: RoleName = None,
    follow: Annotated[
        bool,
        typer.Option("--follow", "-f", help="Keep printing until the group or the run ends."),
    ] = False,
    tail: Annotated[
        int | None, typer.Option(min=0, help="Read only this many last lines of each pod's log.")
    ] = None,
    saved: Annotated[
        bool, typer.Option("--saved", help="Print the ended attempts' saved output instead.")
    ] = False,
    pods: Annotated[
        bool, typer.Option("--pods", help="With -f: follow the pods, and not a detached run.")
    ] = False,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: OutputFormat = None,
) -> None:
    """Print the ranks' output.

    Once the pods are gone, it prints the end of each attempt's. After `run --detach`, -f
    follows that run, and exits as it did.
    """
    from kubecollective.client.cluster_resource import ClusterResource
    from kubecollective.plugin import detached, logs

    resource, as_json = GlobalOptions(namespace, context, kubeconfig, output).open(cli, name)
    group = resource.read()
    options = logs.LogOptions(checked_role(group, role), frozenset(rank or ()), follow, tail, saved)
    logs.check_ranks(group, options)
    if not (pods or saved) and detached.is_shown(resource, group, options):
        raise typer.Exit(detached.show(resource, group, options, as_json))
    if not isinstance(resource, ClusterResource):
        raise Error(
            f"group {name} is local: the process that started it gets its output. Here, `logs` "
            "shows only a detached run"
        )
    logs.show(resource, group, options, as_json)
    for run in () if follow else detached.of_role(group, options.role):
        detached.say(detached.describe(run))


def _run(
    cli: typer.Context,
    name: Name,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    role: SingleRole = None,
    folder: Annotated[
        Path, typer.Option(exists=True, file_okay=False, help="The folder to upload.")
    ] = Path(),
    timeout: Annotated[float | None, duration_option("Stop the command after this long.")] = None,
    pull: Annotated[
        list[Path] | None,
        typer.Option(
            readable=False, help="Fetch this path of the folder when the command ends. Repeatable."
        ),
    ] = None,
    detach: Annotated[
        bool,
        typer.Option("--detach", "-d", help="Leave it running. `logs -f` follows, `stop` ends it."),
    ] = False,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: OutputFormat = None,
) -> None:
    """Run a command on every rank, in a copy of this folder. It starts as under torchrun."""
    _check_pull(pull or [], detach, name)

    from kubecollective.client import readiness
    from kubecollective.plugin import run

    resource, as_json = GlobalOptions(namespace, context, kubeconfig, output).open(cli, name)
    group = resource.read()
    chosen = required_role(group, role)
    if not readiness.is_true(group, "Ready") and not readiness.blocked_reason(group):
        print(f"Waiting for {name}: {readiness.describe_progress(group)}", file=sys.stderr)
    wanted = run.Run(os.urandom(16).hex(), chosen, command, folder, timeout or None, pull or ())
    if not detach:
        raise typer.Exit(run.attached(resource, wanted, as_json))

    from kubecollective.plugin import detached

    detached.start(resource, wanted)
    if as_json:
        print_json({"role": chosen, "id": wanted.id})
    else:
        which = f" --role {chosen}" if len(group.spec.workers) > 1 else ""
        print(f"Detached. To follow it: kubectl collective logs {name}{which} -f")


def _check_pull(paths: list[Path], detach: bool, name: str) -> None:
    if paths and detach:
        raise typer.BadParameter(
            "nobody is there to fetch a detached run's files. When it has ended, use "
            f"`kubectl collective cp --folder . {name}:PATH .`",
            param_hint="--pull",
        )
    for path in paths:
        if path.is_absolute() or ".." in path.parts or not path.parts:
            raise typer.BadParameter(
                f"{str(path)!r} must name something inside the folder, such as checkpoints. "
                "For any other path, use `kubectl collective cp`",
                param_hint="--pull",
            )


def _stop(
    cli: typer.Context,
    name: Name,
    role: RoleName = None,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: OutputFormat = None,
) -> None:
    """Stop a detached run, and wait until its processes are gone. The group stays."""
    from kubecollective.plugin import detached

    resource, as_json = GlobalOptions(namespace, context, kubeconfig, output).open(cli, name)
    group = resource.read()
    run = detached.stop(resource, group, checked_role(group, role))
    if as_json:
        print_json(run.to_dict())
    else:
        print(detached.describe(run))
