"""`kubectl collective local`: runs a manifest's group on this host, in the foreground."""

from __future__ import annotations

import math
import shlex
import signal
import sys
from typing import BinaryIO

from rich.console import Console
from rich.text import Text

from kubecollective.client.local_folder import FOLDER_VARIABLE
from kubecollective.client.output import StderrLine
from kubecollective.local_group import host
from kubecollective.local_group.owned import OwnedResource
from kubecollective.plugin import logs, manifest
from kubecollective.plugin.waiting import ProgressPrinter


def run(file: BinaryIO, as_json: bool, console: Console) -> None:
    """Run the group until its job has succeeded, or until a client deletes a warm group."""
    name, given = manifest.read(file)
    spec, warning = host.adapt_spec(given)
    if warning:
        console.print(Text(f"warning: {warning}", "yellow"), soft_wrap=True)

    def on_line(role: str, rank: int, pod: str, text: str) -> None:
        line = logs.LogLine(role, rank, pod, text).render(len(spec.workers) > 1, as_json)
        to_stderr = type(text) is StderrLine and not as_json
        print(line, file=sys.stderr if to_stderr else sys.stdout, flush=True)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    group, progress = OwnedResource.start(name, spec, on_line), ProgressPrinter(console)
    try:
        folder = shlex.quote(str(group.folder.path))
        export = f"export {FOLDER_VARIABLE}={folder}"
        hint = f"Ctrl-C stops {name}. To reach it from another shell: {export}"
        console.print(hint, soft_wrap=True)
        group.wait("Succeeded" if spec.is_job else "Ready", math.inf, progress.show)
        if not spec.is_job:
            group.wait_until_deleted(progress.show)
    except KeyboardInterrupt:
        console.print("Stopping. Ctrl-C again kills the ranks at once.")
        raise
    finally:
        group.stop()
