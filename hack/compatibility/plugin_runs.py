"""Runs a source tree's plugin on a live group, for the exit codes and JSON keys that it gives."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hack.compatibility import release
from hack.compatibility.surface import Surface
from hack.groups import AppliedGroup

Run = subprocess.CompletedProcess[str]

RECORDED = release.RECORDED / "plugin_output.json"
#: The text of a file in the folder that `run` sends.
SENT_TEXT = "from the caller"

_ON_TRAINER = ("--role=trainer", "--timeout=2m")
#: For a group of `specs.WARM`. In this order, `logs` finds what `run` has printed.
COMMANDS = {
    "run": ("run", *_ON_TRAINER, "--", "sh", "-c", 'echo "$RANK $(cat sent.txt)"'),
    "run of a failing command": ("run", *_ON_TRAINER, "--", "sh", "-c", "exit $((RANK * 7))"),
    "run past its timeout": ("run", "--role=trainer", "--timeout=200ms", "--", "sleep", "600"),
    "check": ("check", *_ON_TRAINER, "--max-bytes=64"),
    "stacks": ("stacks",),
    "logs": ("logs", "--role=trainer"),
    "status": ("status",),
    "reset": ("reset", "--role=rollout", "--timeout=2m"),
    "wait": ("wait", "--timeout=2m"),
}


def run(tree: Path, group: AppliedGroup, command: str, *arguments: str) -> Run:
    plugin = (sys.executable, "-m", "kubecollective.plugin", f"-n={group.namespace}", "-o=json")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sent.txt").write_text(SENT_TEXT)
        return subprocess.run(
            [*plugin, command, group.name, *arguments],
            env=release.environment(tree) | group.cluster.environment,
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=180,
        )


def run_all(tree: Path, group: AppliedGroup) -> dict[str, Run]:
    return {name: run(tree, group, *arguments) for name, arguments in COMMANDS.items()}


def documents(done: Run) -> list[Any]:
    """What a command printed: one document, or one on each line."""
    try:
        return [json.loads(done.stdout)]
    except ValueError:
        return [json.loads(line) for line in done.stdout.splitlines()]


def surface_of(runs: Mapping[str, Run]) -> Surface:
    surface: Surface = {}
    for name, done in runs.items():
        surface[f"exit code of `{name}`"] = {"value": done.returncode}
        for document in documents(done):
            surface |= dict(json_paths(f"output of `{name}` $", document))
    return surface


def json_paths(path: str, value: Any) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the path and the kind of a JSON value, and of every value inside it."""
    kinds = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
    yield path, {"kind": kinds.get(type(value), "number")}
    if isinstance(value, dict):
        for key, item in value.items():
            yield from json_paths(f"{path}.{key}", item)
    elif isinstance(value, list):
        for item in value:
            yield from json_paths(f"{path}[]", item)
