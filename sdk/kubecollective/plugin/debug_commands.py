"""The commands that reach into one rank: `debug`, `exec` and `forward`."""

import json
import re
import time
from typing import Annotated

import typer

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
    required_role,
)

Rank = Annotated[int, typer.Option("--rank", "-r", min=0, help="The rank.")]


def add_to(app: typer.Typer) -> None:
    for command in (_debug, _exec, _forward):
        app.command(command.__name__.lstrip("_"))(command)


def _debug(
    cli: typer.Context,
    name: Name,
    rank: Annotated[
        int | None,
        typer.Option("--rank", "-r", min=0, help="Only this rank. Default: each in turn."),
    ] = None,
    role: RoleName = None,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Open the pdb prompt of a rank that waits at a breakpoint(). Ctrl-D leaves it waiting."""
    from kubecollective.client.coordinator import CoordinatorClient
    from kubecollective.plugin import attach

    resource, _ = GlobalOptions(namespace, context, kubeconfig, None).open(cli, name)
    attach.attach(CoordinatorClient(resource), checked_role(resource.read(), role), rank)


def _exec(
    cli: typer.Context,
    name: Name,
    command: Annotated[list[str] | None, typer.Argument(metavar="[-- COMMAND...]")] = None,
    rank: Rank = 0,
    role: SingleRole = None,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Open a shell, or run a command, beside one rank.

    It has the rank's environment and folder, and ends with the connection.
    """
    from kubecollective.client.coordinator import CoordinatorClient
    from kubecollective.plugin import shell

    resource, _ = GlobalOptions(namespace, context, kubeconfig, None).open(cli, name)
    chosen = required_role(resource.read(), role)
    raise typer.Exit(shell.run(CoordinatorClient(resource), chosen, rank, command or ()))


def _forward(
    cli: typer.Context,
    name: Name,
    ports: Annotated[
        str,
        typer.Argument(
            metavar="[LOCAL:]PORT",
            help="The port in the pod, and the one here if that differs. :PORT takes a free one.",
        ),
    ],
    rank: Rank = 0,
    role: SingleRole = None,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: OutputFormat = None,
) -> None:
    """Forward a local port to a server in one rank's pod."""
    from kubecollective.client.coordinator import CoordinatorClient
    from kubecollective.client.forwarding import forward

    local_port, port = parse_ports(ports)
    resource, as_json = GlobalOptions(namespace, context, kubeconfig, output).open(cli, name)
    chosen = required_role(resource.read(), role)
    with forward(CoordinatorClient(resource), chosen, rank, port, local_port) as url:
        text = f"Forwarding {url} to port {port} of rank {rank}"
        print(json.dumps({"url": url}) if as_json else text, flush=True)
        while True:
            time.sleep(3600)


def parse_ports(text: str) -> tuple[int, int]:
    """The local port and the pod's."""
    if not (found := re.fullmatch(r"(?:([0-9]{0,5}):)?([0-9]{1,5})", text)):
        raise typer.BadParameter(f"{text!r} is not a port, such as 6006, 8080:6006 or :6006")
    local, port = found.groups()
    return int(port if local is None else local or 0), int(port)
