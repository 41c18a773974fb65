"""The plugin's commands, arguments and flags, and the exit codes that show without a cluster."""

import ast
import contextlib
import enum
import inspect
import json
import os
import pkgutil
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any
from unittest import mock

import typer

from hack.compatibility.surface import Surface, python

_SITUATIONS = {
    "status of a group that is not ready": ["status", "pending"],
    "a missing group": ["status", "missing"],
    "a wrong command line": ["status", "pending", "--no-such-flag"],
    "a timeout": ["wait", "pending", "--timeout=1ms"],
    "Ctrl-C": ["wait", "interrupted", "--timeout=1m"],
}


def read(tree: Path) -> Surface:
    main = pkgutil.resolve_name(python.project(tree)["scripts"]["kubectl-collective"])
    (app,) = {value for value in python.loaded_values() if isinstance(value, typer.Typer)}
    surface = dict(_commands("kubectl collective", typer.main.get_command(app)))
    with _api_server() as kubeconfig:
        for situation, arguments in _SITUATIONS.items():
            code = _exit_code(main, [*arguments, f"--kubeconfig={kubeconfig}"])
            surface[f"exit code for {situation}"] = {"value": code}
    return surface | {f"exit code {code}": {} for code in _exit_codes_in_source(main)}


def _commands(path: str, command: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    required = []
    for parameter in command.params:
        positional = parameter in arguments
        names = [*parameter.opts, *parameter.secondary_opts]
        for name in [f"argument {arguments.index(parameter) + 1}"] if positional else names:
            yield f"{path} {name}", _parameter(parameter)
        if parameter.required:
            required.append(name if positional else max(names, key=len))
    yield path, {"required": required}
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _commands(f"{path} {name}", subcommand)


def _parameter(parameter: Any) -> dict[str, Any]:
    default = getattr(parameter.default, "value", parameter.default)
    kind = parameter.type_descriptor.annotation
    is_choice = isinstance(kind, enum.EnumMeta)
    properties = {
        "default": str(default) if isinstance(default, Path) else default,
        "enum": [each.value for each in kind] if is_choice else None,
        "minimum": getattr(parameter, "min", None),
        "maximum": getattr(parameter, "max", None),
        "takes a value": not getattr(parameter, "is_flag", False),
        "repeatable": parameter.multiple or parameter.nargs == -1 or None,
    }
    return {name: value for name, value in properties.items() if value is not None}


def _exit_code(main: Callable[[], None], arguments: list[str]) -> object:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with mock.patch.object(sys, "argv", ["kubectl-collective", *arguments]):
        try:
            main()
        except SystemExit as end:
            return end.code or 0
    return 0


def _exit_codes_in_source(main: Callable[[], None]) -> set[int]:
    """The constants that the plugin gives to `exit`. Some, such as 3, take a cluster to provoke."""
    package = main.__module__.rpartition(".")[0]
    codes = set()
    for name, module in list(sys.modules.items()):
        if not name.startswith(f"{package}."):
            continue
        for call in ast.walk(ast.parse(inspect.getsource(module))):
            if isinstance(call, ast.Call) and ast.unparse(call.func).lower().endswith("exit"):
                for node in ast.walk(call):
                    if isinstance(node, ast.Name | ast.Attribute | ast.Constant):
                        with contextlib.suppress(NameError):  # a local variable
                            value = eval(ast.unparse(node), vars(module))
                            codes |= {int(value)} if isinstance(value, int) else set()
    return codes - {0}


class _Groups(BaseHTTPRequestHandler):
    """Serves a new group under any name but `missing`. Reading `interrupted` presses Ctrl-C."""

    def do_GET(self) -> None:
        name = self.path.partition("?")[0].rpartition("/")[2]
        body = json.dumps({"metadata": {"name": name}, "spec": {"workers": [{}]}}).encode()
        self.send_response(404 if name == "missing" else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
        if name == "interrupted":
            os.kill(os.getpid(), signal.SIGINT)


@contextlib.contextmanager
def _api_server() -> Iterator[str]:
    """Gives the path of a kubeconfig for a mock API server on loopback."""
    with (
        HTTPServer(("127.0.0.1", 0), _Groups) as server,
        tempfile.NamedTemporaryFile("w") as file,
        mock.patch.dict(os.environ, NO_PROXY="127.0.0.1", no_proxy="127.0.0.1"),
    ):
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        cluster = {"server": f"http://127.0.0.1:{server.server_port}"}
        kubeconfig = {
            "clusters": [{"name": "mock", "cluster": cluster}],
            "contexts": [{"name": "mock", "context": {"cluster": "mock"}}],
            "current-context": "mock",
        }
        json.dump(kubeconfig, file)
        file.flush()
        try:
            yield file.name
        finally:
            server.shutdown()
