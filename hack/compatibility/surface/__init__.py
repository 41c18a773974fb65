"""Reads the public surface of a source tree: all that users and other versions depend on.

One reader must serve the release and today's tree, so it starts from public names and entry points
and never names an internal module or class.
"""

import json
import sys
from pathlib import Path
from typing import Any

from hack import paths
from hack.commands import run
from hack.compatibility import release

#: By the name of an item, such as `metric kubecollective_leader`, its properties. The property's
#: name decides how it may change: see `hack.compatibility.breaks`.
Surface = dict[str, dict[str, Any]]

RECORDED = release.RECORDED / "surface.json"


def read(tree: Path) -> Surface:
    """Imports the tree's code, in a process of its own."""
    environment = release.environment(tree)
    output = run(sys.executable, "-m", __name__, tree, env=environment, cwd=paths.ROOT)
    return dict(json.loads(output))


def load(file: Path = RECORDED) -> Surface:
    return dict(json.loads(file.read_text()))


def dumps(surface: Surface) -> str:
    """JSON with one item on each line."""
    lines = [
        f"{json.dumps(name)}: {json.dumps(surface[name], sort_keys=True)}"
        for name in sorted(surface)
    ]
    return "{\n" + ",\n".join(lines) + "\n}\n"
