"""The soak's memory check: the coordinator and the agents outlive the faults, and must not grow."""

import json
import re
from collections.abc import Iterable

from hack.groups import AppliedGroup
from kubecollective_worker.agent.actor import Agent

#: The share by which they may grow together.
MAX_GROWTH = 0.1
#: Their command lines. Ray names an actor's process after its class.
COORDINATOR = r"\S*python\S* \S*/entry\.py coordinator"
AGENT = rf"ray::{Agent.__name__}\b"

#: A program that prints the pid, command line and KiB of anonymous memory of each process.
LIST_PROCESSES = r"""
import contextlib, json, os, re
found = []
for pid in filter(str.isdigit, os.listdir("/proc")):
    with contextlib.suppress(OSError):  # It has ended meanwhile.
        command = open(f"/proc/{pid}/cmdline", errors="replace").read().replace("\0", " ")
        if memory := re.search(r"RssAnon:\s*(\d+)", open(f"/proc/{pid}/status").read()):
            found.append([int(pid), command, int(memory[1])])
print(json.dumps(found))
"""


def kibibytes_of(pattern: str, processes: Iterable[tuple[int, str, int]]) -> int:
    """The memory of the one process whose command line matches."""
    found = [kibibytes for _, command, kibibytes in processes if re.match(pattern, command)]
    if len(found) != 1:
        raise RuntimeError(f"Expected one process that matches {pattern}, and found {len(found)}.")
    return found[0]


def kibibytes(group: AppliedGroup, timeout: float) -> int:
    """The memory of the coordinator and of every pod's agent, once the group is Ready."""
    status = group.wait_ready(timeout=timeout)
    assert status.coordinator
    targets = [(status.coordinator.pod, "coordinator", COORDINATOR)]
    targets += [(pod.name, "worker", AGENT) for pod in status.workers[0].pods]
    total = 0
    for pod, container, pattern in targets:
        listed = group.exec(pod, "python3", "-ISc", LIST_PROCESSES, container=container)
        total += kibibytes_of(pattern, json.loads(listed))
    return total


def is_flat(early: int | None, late: int | None) -> bool:
    """Whether both were measured, and the growth between them is within the limit."""
    return bool(early and late and late <= early * (1 + MAX_GROWTH))
