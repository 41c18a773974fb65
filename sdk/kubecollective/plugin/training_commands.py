"""The commands that show the training: `list`, `top`, `history` and `profile`."""

import sys
from pathlib import Path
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
    console,
    print_json,
    required_role,
)


def add_to(app: typer.Typer) -> None:
    for command in (_list, _top, _history, _profile):
        app.command(command.__name__.lstrip("_"))(command)


def _list(
    cli: typer.Context,
    all_namespaces: Annotated[
        bool, typer.Option("--all-namespaces", "-A", help="Of every namespace.")
    ] = False,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: OutputFormat = None,
) -> None:
    """List the groups, each with its step, speed and goodput."""
    from kubecollective.client.kube_client import KubeClient
    from kubecollective.client.local_resource import LocalResource
    from kubecollective.plugin import listing

    options = GlobalOptions(namespace, context, kubeconfig, output)
    target, place = options.target(cli), "in any namespace"
    if not (all_namespaces or any(target)) and (local := LocalResource.from_environment(None)):
        documents = [local.document()]
    else:
        kube = KubeClient(*target)
        documents = listing.read(kube, all_namespaces)
        place = place if all_namespaces else f"in the namespace {kube.namespace}"
    if options.as_json(cli):
        print_json(documents)
    elif documents:
        listing.show(documents, all_namespaces, console())
    else:
        print(f"There is no CollectiveGroup {place}.", file=sys.stderr)


def _top(
    cli: typer.Context,
    name: Name,
    role: RoleName = None,
    once: Annotated[bool, typer.Option("--once", help="List every rank, and exit.")] = False,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: OutputFormat = None,
) -> None:
    """Show each rank's step, step time, wait and memory, live."""
    from kubecollective.errors import Error
    from kubecollective.plugin import top

    resource, as_json = GlobalOptions(namespace, context, kubeconfig, output).open(cli, name)
    views, terminal = top.views(resource, checked_role(resource.read(), role)), console()
    if as_json:
        if (view := next(views)).note:
            raise Error(f"group {name} has no running ranks. {view.note}")
        print_json(list(map(vars, view.ranks)))
    elif once or not terminal.is_terminal:
        terminal.print(top.listing(next(views)))
    else:
        top.follow(views, terminal)


def _history(
    cli: typer.Context,
    name: Name,
    role: RoleName = None,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: OutputFormat = None,
) -> None:
    """Show the attempts as a timeline, and where the time went."""
    from kubecollective.plugin import history

    resource, as_json = GlobalOptions(namespace, context, kubeconfig, output).open(cli, name)
    group = resource.read()
    timelines = history.timelines(group, checked_role(group, role))
    if as_json:
        print_json(history.to_json(group, timelines))
    else:
        history.show(group, timelines, console())


def _profile(
    cli: typer.Context,
    name: Name,
    seconds: Annotated[float, typer.Option(help="Record whole steps for this long.")] = 5,
    rank: Annotated[
        list[int] | None,
        typer.Option(
            "--rank", "-r", min=0, help="Repeatable. Default: up to 8, with the straggler."
        ),
    ] = None,
    file: Annotated[
        Path, typer.Option(dir_okay=False, writable=True, help="The trace to write.")
    ] = Path("trace.json"),
    role: SingleRole = None,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: OutputFormat = None,
) -> None:
    """Record some steps with torch's profiler, for Perfetto."""
    from kubecollective.client import profiles
    from kubecollective.client.coordinator import CoordinatorClient
    from kubecollective_worker.contracts.ranks import name_ranks

    if not file.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {file.parent}", param_hint="--file")
    resource, as_json = GlobalOptions(namespace, context, kubeconfig, output).open(cli, name)
    chosen = required_role(resource.read(), role)
    profile = profiles.record(CoordinatorClient(resource), chosen, seconds, rank or None)
    profile.save(file)
    if as_json:
        print_json({"file": str(file), "role": chosen, "ranks": profile.ranks})
    else:
        print(f"{file} has {name_ranks(profile.ranks)}. Open it at https://ui.perfetto.dev")
