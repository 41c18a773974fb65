"""The commands of `kubectl collective`.

To add a command, add a function here that parses its options, and put its work in a module of this
package, as `stacks` does. Import that module inside the function, so that `--help` and completion
stay fast. Document the command in `docs/plugin.md`.

- To ask the coordinator, use `CoordinatorClient.request`, and add a route in the runtime's
  `coordinator/server.py`, with its path in `contracts/websocket.py`.
- To read from ranks that are busy or run a job, let that route ask the agents, as `stacks` does:
  see `stacks` in `agent/rank_requests.py`, and `AgentHandle` in `coordinator/actor_runtime.py`.
- To run code on idle ranks, add a built-in call, as `check` and `run` do: its name in the runtime's
  `contracts/builtin_calls.py`, and its function in `rank/builtin_calls/`.
"""

import math
import re
import sys
from enum import Enum
from typing import Annotated, Any

import typer

from kubecollective.errors import Error
from kubecollective.plugin import (
    debug_commands,
    file_commands,
    run_commands,
    submit_commands,
    training_commands,
)
from kubecollective.plugin.options import (
    EXIT_TIMED_OUT,
    GlobalOptions,
    Kubeconfig,
    KubeContext,
    Name,
    Namespace,
    OutputFormat,
    RoleName,
    SingleRole,
    Timeout,
    checked_role,
    console,
    duration_option,
    print_json,
    required_role,
)
from kubecollective.version import __version__

_EXIT_SLOW_NODE = 3


class WaitCondition(str, Enum):
    READY = "Ready"
    SUCCEEDED = "Succeeded"


class Shell(str, Enum):
    BASH = "bash"
    FISH = "fish"
    ZSH = "zsh"


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Importing rich would double the time that --help takes.
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"kubectl-collective {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    cli: typer.Context,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: OutputFormat = None,
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show the client's version."
        ),
    ] = False,
) -> None:
    """Inspect collective groups, and run commands on them."""
    cli.obj = GlobalOptions(namespace, context, kubeconfig, output)


@app.command("status")
def _status(
    cli: typer.Context,
    name: Name,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: OutputFormat = None,
) -> None:
    """Show the conditions, the ranks by node, and the last failure."""
    from kubecollective.plugin import status

    resource, as_json = GlobalOptions(namespace, context, kubeconfig, output).open(cli, name)
    if as_json:
        print_json(resource.document().get("status", {}))
    else:
        status.show(resource.read(), console())


training_commands.add_to(app)


@app.command("wait")
def _wait(
    cli: typer.Context,
    name: Name,
    condition: Annotated[
        WaitCondition, typer.Option("--for", case_sensitive=False)
    ] = WaitCondition.READY,
    timeout: Timeout = None,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: OutputFormat = None,
) -> None:
    """Wait until the group is Ready, or its job has Succeeded. Exits at once if it fails."""
    from kubecollective.plugin import waiting

    resource, as_json = GlobalOptions(namespace, context, kubeconfig, output).open(cli, name)
    limit = math.inf if timeout is None else timeout
    group = waiting.wait(resource, condition.value, limit, console(stderr=True))
    if wrong_world := group.status.condition("WrongWorld"):
        console(stderr=True).print(f"Warning: {wrong_world.message}", style="yellow")
    if as_json:
        print_json(group.status.to_dict())
    else:
        print(f"{name} is {condition.value}: {group.status.world_size} ranks")


run_commands.add_to(app)
file_commands.add_to(app)
debug_commands.add_to(app)
submit_commands.add_to(app)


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
    """Show each rank's Python stack. Ranks with the same stack are shown together."""
    from kubecollective.client.coordinator import CoordinatorClient
    from kubecollective.plugin import stacks
    from kubecollective_worker.contracts import websocket

    resource, as_json = GlobalOptions(namespace, context, kubeconfig, output).open(cli, name)
    chosen = checked_role(resource.read(), role)
    answer = CoordinatorClient(resource).request("GET", websocket.STACKS_PATH, chosen, timeout=30)
    groups = stacks.group_by_stack(answer["stacks"])
    if as_json:
        print_json([vars(group) for group in groups])
    else:
        stacks.show(groups, console())


@app.command("check")
def _check(
    cli: typer.Context,
    name: Name,
    role: SingleRole = None,
    max_bytes: Annotated[
        int | None,
        typer.Option(min=4, help="The largest message. Default: 8 MiB, or 256 MiB on GPUs."),
    ] = None,
    timeout: Timeout = None,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: OutputFormat = None,
) -> None:
    """Measure all-reduce speed and the bandwidth between nodes. Exits with 3 if a node is slow."""
    from kubecollective.plugin import check

    resource, as_json = GlobalOptions(namespace, context, kubeconfig, output).open(cli, name)
    chosen = required_role(resource.read(), role)
    result = check.measure(resource, chosen, max_bytes, timeout or None)
    if as_json:
        print_json(result.to_json())
    else:
        check.show(result, console())
    raise typer.Exit(_EXIT_SLOW_NODE if result.survey.slow else 0)


@app.command("reset")
def _reset(
    cli: typer.Context,
    name: Name,
    role: RoleName = None,
    timeout: Annotated[
        float | None, duration_option("Give up after this long. Default: 15m.")
    ] = None,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: OutputFormat = None,
) -> None:
    """Restart the ranks' processes on the same pods. Their state is lost."""
    from kubecollective.client.coordinator import WAIT_SECONDS, CoordinatorClient
    from kubecollective_worker.contracts import websocket

    resource, as_json = GlobalOptions(namespace, context, kubeconfig, output).open(cli, name)
    chosen = checked_role(resource.read(), role)
    answer = CoordinatorClient(resource).request(
        "POST", websocket.RESET_PATH, chosen, timeout or WAIT_SECONDS
    )
    if as_json:
        print_json(answer)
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
    """Run a group on this host, with no Kubernetes. It ends with its job, or on Ctrl-C."""
    from kubecollective.plugin import local

    as_json = GlobalOptions(None, None, None, output).as_json(cli)
    local.run(file, as_json, console(stderr=True))


@app.command("version")
def _version(
    cli: typer.Context,
    client: Annotated[bool, typer.Option("--client", help="Do not ask a cluster.")] = False,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: OutputFormat = None,
) -> None:
    """Show the versions of the client and the operator. It also works with no cluster."""
    options = GlobalOptions(namespace, context, kubeconfig, output)
    document: dict[str, Any] = {"client": __version__}
    if not options.as_json(cli):
        print(f"Client: {__version__}", flush=True)
    lines = []
    if not client:
        from kubecollective.client.kube_client import KubeClient
        from kubecollective.plugin import operators

        try:
            found = operators.find(KubeClient(*options.target(cli), hurried=True))
            document["operators"], lines = list(map(vars, found)), list(map(str, found))
        except Error as error:
            document["operators"], document["error"] = [], str(error)
            lines = [f"unknown: {error}"]
    if options.as_json(cli):
        print_json(document)
    else:
        sys.stdout.writelines(f"Operator: {line}\n" for line in lines)


@app.command("completion")
def _completion(shell: Annotated[Shell, typer.Argument(help="The shell.")]) -> None:
    """Print a shell's completion script for `kubectl-collective`."""
    from kubecollective.plugin import shell_scripts

    print(shell_scripts.BY_SHELL[shell.value].strip())


def normalize_short_options(arguments: list[str]) -> list[str]:
    """Rewrite `-n=a` as `-na`. kubectl reads the value as "a", and Typer would read "=a"."""
    end_of_options = arguments.index("--") if "--" in arguments else len(arguments)
    joined = [
        re.sub(r"^(-[a-z])=(?=.)", r"\1", argument) for argument in arguments[:end_of_options]
    ]
    return joined + arguments[end_of_options:]


def complete(words: list[str] | None = None) -> None:
    """`kubectl_complete-collective`, which kubectl runs to complete `kubectl collective ...`."""
    from kubecollective.plugin import completion

    print(*completion.answer(app, sys.argv[1:] if words is None else words), sep="\n")


def main() -> None:
    if sys.argv[1:2] == ["__complete"]:  # Its words are unfinished, so they must not be parsed.
        complete(sys.argv[2:])
        return
    try:
        app(normalize_short_options(sys.argv[1:]), prog_name="kubectl collective")
    except (Error, OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(EXIT_TIMED_OUT if isinstance(error, TimeoutError) else 1)
