"""The commands that run a program on a warm group and show its output: `run` and `logs`."""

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
    required_role,
)


def add_to(app: typer.Typer) -> None:
    for command in (_logs, _run):
        app.command(command.__name__.lstrip("_"))(command)


def _logs(
    cli: typer.Context,
    name: Name,
    rank: Annotated[
        list[int] | None, typer.Option("--rank", "-r", min=0, help="Only this rank. Repeatable.")
    ] = None,
    role: RoleName = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing until the group ends.")
    ] = False,
    tail: Annotated[
        int | None, typer.Option(min=0, help="Read only this many last lines of each pod's log.")
    ] = None,
    saved: Annotated[
        bool, typer.Option("--saved", help="Print the ended attempts' saved output instead.")
    ] = False,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: OutputFormat = None,
) -> None:
    """Print the ranks' output.

    Once the pods are gone, it prints the end of each attempt's.
    """
    from kubecollective.client.cluster_resource import ClusterResource
    from kubecollective.plugin import logs

    resource, as_json = GlobalOptions(namespace, context, kubeconfig, output).open(cli, name)
    if not isinstance(resource, ClusterResource):
        raise Error(f"group {name} is local: the process that started it gets its output")
    group = resource.read()
    options = logs.LogOptions(checked_role(group, role), frozenset(rank or ()), follow, tail, saved)
    logs.show(resource, group, options, as_json)


def _run(
    cli: typer.Context,
    name: Name,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    role: SingleRole = None,
    folder: Annotated[
        Path, typer.Option(exists=True, file_okay=False, help="The folder to upload.")
    ] = Path(),
    timeout: Annotated[float | None, duration_option("Stop the command after this long.")] = None,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: OutputFormat = None,
) -> None:
    """Run a command on every rank, in a copy of this folder. It starts as under torchrun."""
    from kubecollective.client import readiness
    from kubecollective.plugin import run

    resource, as_json = GlobalOptions(namespace, context, kubeconfig, output).open(cli, name)
    group = resource.read()
    chosen = required_role(group, role)
    if not readiness.is_true(group, "Ready") and not readiness.blocked_reason(group):
        print(f"Waiting for {name}: {readiness.describe_progress(group)}", file=sys.stderr)
    raise typer.Exit(run.run(resource, chosen, command, folder, timeout or None, as_json))
