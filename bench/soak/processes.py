"""Finds our own processes among those of a pod or a node."""

import re
from collections.abc import Iterable

from kubecollective_worker.agent.actor import Agent

#: A pid, a command line, and KiB of anonymous memory.
Process = tuple[int, str, int]

#: The command lines. Ray names an actor's process after its class.
COORDINATOR = r"\S*python\S* \S*/entry\.py coordinator"
AGENT = rf"ray::{Agent.__name__}\b"
OPERATOR = r"python -m kubecollective_operator $"

#: A program that prints every `Process` that it can see, as JSON.
LIST = r"""
import contextlib, json, os, re
found = []
for pid in filter(str.isdigit, os.listdir("/proc")):
    with contextlib.suppress(OSError):  # It has ended meanwhile.
        command = open(f"/proc/{pid}/cmdline", errors="replace").read().replace("\0", " ")
        if memory := re.search(r"RssAnon:\s*(\d+)", open(f"/proc/{pid}/status").read()):
            found.append([int(pid), command, int(memory[1])])
print(json.dumps(found))
"""


def matching(pattern: str, processes: Iterable[Process]) -> list[Process]:
    return [process for process in processes if re.match(pattern, process[1])]


def the_one(pattern: str, processes: Iterable[Process]) -> Process:
    """The one process whose command line matches."""
    found = matching(pattern, processes)
    if len(found) != 1:
        raise RuntimeError(f"Expected one process that matches {pattern}, and found {len(found)}.")
    return found[0]
