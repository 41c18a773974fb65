"""`local`: runs the group of a manifest on this host, in the foreground."""

from __future__ import annotations

import math
import shlex
from typing import BinaryIO

from rich.console import Console
from rich.text import Text

from kubecollective.local_group.folder import VARIABLE
from kubecollective.local_group.starting import OwnedResource
from kubecollective.plugin import logs, manifest
from kubecollective.plugin.waiting import Steps


def run(file: BinaryIO, as_json: bool, console: Console) -> None:
    """Returns when a job has succeeded, or a warm group has been deleted by a client."""
    name, spec = manifest.read(file)

    def on_line(role: str, rank: int, pod: str, text: str) -> None:
        print(logs.Line(role, rank, pod, text).render(len(spec.workers) > 1, as_json), flush=True)

    def warn(text: str) -> None:
        console.print(Text(f"warning: {text}", "yellow"), soft_wrap=True)

    group, steps = OwnedResource.start(name, spec, on_line, warn), Steps(console)
    try:
        group.wait("Ready", math.inf, steps.show)
        if spec.is_job:
            group.wait("Succeeded", math.inf, steps.show)
            return
        folder = shlex.quote(str(group.folder.path))
        console.print(
            f"{name} runs until you press Ctrl-C. To reach it with kubectl collective or "
            f"kc.connect(), in another shell:\n  export {VARIABLE}={folder}",
            soft_wrap=True,
        )
        group.wait_until_deleted(steps.show)
    finally:
        group.end()
