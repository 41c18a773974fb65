"""Shell completion, in the protocol that kubectl speaks with `kubectl_complete-collective`.

The request is the words after `collective`, of which the last is unfinished and may be empty. The
answer is a line for each candidate, with a description after a tab, and then a line that says
whether the shell should offer files instead. Commands and options are read from the command line's
own definition, so a new one needs nothing here.
"""

from __future__ import annotations

import contextlib
import io
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import typer

if TYPE_CHECKING:
    from kubecollective.client.kube_client import KubeClient
    from kubecollective.client.local_resource import LocalResource

_FILES, _NO_FILES = ":0", ":4"
#: The parameters whose values are paths, or a command's words.
_PATHS = ("command", "file", "folder", "kubeconfig", "source", "to", "pull")


@dataclass
class _Line:
    """What the finished words of a command line say."""

    command: Any
    #: By the name of the parameter.
    values: dict[str, str] = field(default_factory=dict)
    #: The option whose value is the next word.
    awaited: Any = None
    after_separator: bool = False

    @property
    def options(self) -> list[Any]:
        return self._parameters("option")

    @property
    def subcommands(self) -> dict[str, Any]:
        return dict(getattr(self.command, "commands", {}))

    @property
    def next_argument(self) -> Any:
        left = (each for each in self._parameters("argument") if each.name not in self.values)
        return next(left, None)

    def option(self, flag: str) -> Any:
        return next((each for each in self.options if flag in each.opts), None)

    def add(self, word: str) -> None:
        if self.awaited:
            self.values[self.awaited.name], self.awaited = word, None
        elif word == "--":
            self.after_separator = True
        elif word.startswith("-") and not self.after_separator:
            flag, value = _split(word)
            if (option := self.option(flag)) and not option.is_flag:
                self.awaited = option
                if value is not None:
                    self.add(value)
        elif word in self.subcommands:
            self.command = self.subcommands[word]
        elif (argument := self.next_argument) and argument.nargs == 1:
            self.values[argument.name] = word

    def _parameters(self, kind: str) -> list[Any]:
        context = typer.Context(self.command, help_option_names=["-h", "--help"])
        return [each for each in self.command.get_params(context) if each.param_type_name == kind]


def answer(app: typer.Typer, words: list[str]) -> list[str]:
    """Return the lines that answer a request."""
    *finished, start = words or [""]
    line = _Line(typer.main.get_command(app))
    for word in finished:
        line.add(word)
    is_option = start.startswith("-") and not (line.awaited or line.after_separator)
    if is_option and "=" not in start:
        flags = {flag: option.help for option in line.options for flag in option.opts}
        return _matching(flags, start)
    if is_option:
        flag, _, start = start.partition("=")
        return _values(line, line.option(flag), start)
    if line.subcommands and not line.awaited:
        return _matching({name: each.help for name, each in line.subcommands.items()}, start)
    return _values(line, line.awaited or line.next_argument, start)


def _split(word: str) -> tuple[str, str | None]:
    """Split `--namespace=a`, `-n=a` or `-na` into the flag and its value."""
    if word.startswith("--") or word[2:3] == "=":
        flag, equals, value = word.partition("=")
        return flag, value if equals else None
    return word[:2], word[2:] or None


def _matching(described: dict[str, str | None], start: str) -> list[str]:
    lines = (
        f"{candidate}\t{' '.join((description or '').split())}".rstrip()
        for candidate, description in described.items()
        if candidate.startswith(start) and candidate.isprintable()
    )
    return [*lines, _NO_FILES]


def _values(line: _Line, parameter: Any, start: str) -> list[str]:
    if parameter is None:
        return [_NO_FILES]
    if parameter.name in _PATHS:
        return [_FILES]
    if look_up := _LOOK_UPS.get(parameter.name):
        # Whatever goes wrong, a message would land in the middle of the line that is being typed.
        with contextlib.suppress(Exception), contextlib.redirect_stderr(io.StringIO()):
            return _matching(dict.fromkeys(look_up(line.values)), start)
        return [_NO_FILES]
    choices = parameter.shell_complete(typer.Context(line.command), start)
    return [*(choice.value for choice in choices), _NO_FILES]


def _groups(values: dict[str, str]) -> list[str]:
    from kubecollective.api import API_VERSION, PLURAL

    if local := _local(values, None):
        return [local.name]
    kube = _kube(values)
    return _names(kube, kube.path(PLURAL, api=f"apis/{API_VERSION}"))


def _roles(values: dict[str, str]) -> list[str]:
    from kubecollective.client.cluster_resource import ClusterResource

    resource = _local(values, values["name"]) or ClusterResource(_kube(values), values["name"])
    return [worker.role for worker in resource.read().spec.workers]


def _namespaces(values: dict[str, str]) -> list[str]:
    return _names(_kube(values), "/api/v1/namespaces")


def _contexts(values: dict[str, str]) -> list[str]:
    from kubecollective.client.kube_client import context_names

    return context_names(values.get("kubeconfig"))


_LOOK_UPS = {"name": _groups, "role": _roles, "namespace": _namespaces, "context": _contexts}


def _target(values: dict[str, str]) -> tuple[str | None, str | None, str | None]:
    return values.get("namespace"), values.get("context"), values.get("kubeconfig")


def _local(values: dict[str, str], name: str | None) -> LocalResource | None:
    from kubecollective.client.local_resource import LocalResource

    return None if any(_target(values)) else LocalResource.from_environment(name)


def _kube(values: dict[str, str]) -> KubeClient:
    from kubecollective.client.kube_client import KubeClient

    return KubeClient(*_target(values), hurried=True)


def _names(kube: KubeClient, path: str) -> list[str]:
    return [item["metadata"]["name"] for item in kube.request("GET", path)["items"]]
