"""The options that the plugin's commands share, and their ways to print."""

import json
import re
import sys
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kubecollective.errors import Error

if TYPE_CHECKING:
    from rich.console import Console

    from kubecollective.api import CollectiveGroup
    from kubecollective.client.group_resource import GroupResource

#: The same exit code as timeout(1).
EXIT_TIMED_OUT = 124

_UNITS = {"h": 3600, "m": 60, "s": 1, "ms": 0.001, "": 1}
_DURATION_PART = r"(\d+(?:\.\d+)?)(h|ms|m|s|$)"


class Format(str, Enum):
    TEXT = "text"
    JSON = "json"


def parse_duration(text: str) -> float:
    """Parse a duration in kubectl's format, such as 90s or 1h30m. A bare number is seconds."""
    if not re.fullmatch(f"(?:{_DURATION_PART})+", text):
        raise typer.BadParameter(f"{text!r} is not a duration, such as 90s, 5m or 1h30m")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_DURATION_PART, text))


def duration_option(help_text: str) -> Any:
    return typer.Option(parser=parse_duration, metavar="DURATION", help=help_text)


Name = Annotated[str, typer.Argument(metavar="NAME", help="The CollectiveGroup.")]
Namespace = Annotated[
    str | None, typer.Option("--namespace", "-n", help="Default: the context's namespace.")
]
KubeContext = Annotated[str | None, typer.Option("--context", help="The kubeconfig context.")]
Kubeconfig = Annotated[str | None, typer.Option("--kubeconfig", help="The kubeconfig file.")]
OutputFormat = Annotated[
    Format | None, typer.Option("--output", "-o", help="The output format. Default: text.")
]
RoleName = Annotated[str | None, typer.Option("--role", help="Only this role.")]
SingleRole = Annotated[str | None, typer.Option(help="Required if the group has several roles.")]
Timeout = Annotated[float | None, duration_option("Give up after this long. Default: no limit.")]


@dataclass(frozen=True)
class GlobalOptions:
    """kubectl's standard options, which may come before the command or after it."""

    namespace: str | None
    context: str | None
    kubeconfig: str | None
    output: Format | None

    def target(self, cli: typer.Context) -> tuple[str | None, str | None, str | None]:
        outer: GlobalOptions = cli.obj
        return (
            self.namespace or outer.namespace,
            self.context or outer.context,
            self.kubeconfig or outer.kubeconfig,
        )

    def open(self, cli: typer.Context, name: str) -> tuple["GroupResource", bool]:
        """Return the group's resource, and whether to print JSON."""
        from kubecollective.client.local_resource import LocalResource

        target = self.target(cli)
        if not any(target) and (local := LocalResource.from_environment(name)):
            return local, self.as_json(cli)

        from kubecollective.client.cluster_resource import ClusterResource
        from kubecollective.client.kube_client import KubeClient

        return ClusterResource(KubeClient(*target), name), self.as_json(cli)

    def as_json(self, cli: typer.Context) -> bool:
        return (self.output or cli.obj.output) is Format.JSON


def checked_role(group: "CollectiveGroup", role: str | None) -> str:
    """Return `role` if the group has it, or "" for all roles if none was given."""
    if role and all(worker.role != role for worker in group.spec.workers):
        raise Error(f"group {group.metadata.name} has no role {role!r}, only {_role_names(group)}")
    return role or ""


def required_role(group: "CollectiveGroup", role: str | None) -> str:
    """Return `role` if the group has it, or the group's only role if none was given."""
    if not role and len(group.spec.workers) > 1:
        name = group.metadata.name
        raise Error(f"group {name} has the roles {_role_names(group)}: choose one with --role")
    return checked_role(group, role) or group.spec.workers[0].role


def _role_names(group: "CollectiveGroup") -> str:
    return ", ".join(worker.role for worker in group.spec.workers)


def console(stderr: bool = False) -> "Console":
    """Return a console that reads no user text as markup, and wraps no lines in a pipe."""
    from rich.console import Console

    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    width = None if is_terminal else 10_000
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))
