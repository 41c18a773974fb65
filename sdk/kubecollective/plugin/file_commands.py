"""The command `cp`."""

import dataclasses
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from kubecollective.errors import Error
from kubecollective.plugin.options import (
    GlobalOptions,
    Kubeconfig,
    KubeContext,
    Namespace,
    OutputFormat,
    SingleRole,
    print_json,
    required_role,
)

_IN_GROUP = re.compile(r"([a-z][-a-z0-9]*):(.*)", re.DOTALL)


def add_to(app: typer.Typer) -> None:
    app.command("cp")(_cp)


def _cp(
    cli: typer.Context,
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A file or a folder: PATH or NAME:PATH.")
    ],
    to: Annotated[str, typer.Argument(metavar="TO", help="The copy: NAME:PATH or PATH.")],
    rank: Annotated[
        int | None,
        typer.Option("--rank", "-r", min=0, help="Only this rank's pod. Default: all pods."),
    ] = None,
    folder: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            file_okay=False,
            help="The group's path is in its copy of this folder, where `run` works.",
        ),
    ] = None,
    role: SingleRole = None,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: OutputFormat = None,
) -> None:
    """Copy a file or a folder to the group NAME, or from it."""
    remote_source, remote_to = _IN_GROUP.fullmatch(source), _IN_GROUP.fullmatch(to)
    remote = remote_source or remote_to
    if not remote or (remote_source and remote_to):
        raise typer.BadParameter(
            "exactly one of SOURCE and TO must be NAME:PATH, with the name of a group. "
            "Begin a local path that has a colon with ./"
        )

    from kubecollective.client import readiness, transfers
    from kubecollective.client.coordinator import CoordinatorClient
    from kubecollective_worker.contracts.limits import describe_size
    from kubecollective_worker.contracts.text import plain

    name, path = remote[1], remote[2] or "."
    resource, as_json = GlobalOptions(namespace, context, kubeconfig, output).open(cli, name)
    group = resource.read()
    coordinator, chosen = CoordinatorClient(resource), required_role(group, role)
    is_settled = readiness.is_true(group, "Ready") or readiness.has_finished(group)
    if not (is_settled or readiness.blocked_reason(group)):
        print(f"Waiting for {name}: {readiness.describe_progress(group)}", file=sys.stderr)
    try:
        if remote_to:
            done = transfers.upload(coordinator, chosen, source, path, rank, folder)
        else:
            done = transfers.download(coordinator, chosen, path, to, rank, folder)
    except transfers.PathNotFound as error:
        if folder or path.startswith(("/", "~")):
            raise
        raise Error(f"{error}. For what `run` wrote from this folder, add `--folder .`") from None
    if as_json:
        print_json(dataclasses.asdict(done))
    else:
        size = describe_size(done.size) if done.size >= 1024 else _count(done.size, "byte")
        pods = f"{'in' if remote_to else 'from'} {_count(done.pods, 'pod')}"
        print(f"Copied {_count(done.files, 'file')} ({size}) to {plain(done.path)}, {pods}.")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
