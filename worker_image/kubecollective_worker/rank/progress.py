"""How far this process has come in each of its process groups.

torch has no public way to ask. The counts come from its flight recorder and its sequence numbers.
Where a version of torch lacks them, hangs go undetected until torch's own timeout.
"""

from __future__ import annotations

import contextlib
import itertools
import json
from typing import Any

import torch
import torch.distributed as dist

from kubecollective_worker import ray_backend

_unknown = itertools.count()
#: The recorder never forgets a process group, and the groups of each epoch reuse the same names.
_retired: set[tuple[str, str]] = set()
_standalone: dict[str, Any] = {}


def _groups() -> dict[str, Any]:
    named = dict(dist.distributed_c10d._world.pg_names)
    return {name: group for group, name in named.items()} | _standalone


def follow(group: Any) -> None:
    """Count a role's own communicator too, though it is not among torch's named groups."""
    _standalone.clear()
    if group is not None:
        _standalone[group.group_name] = group


def _recorded() -> dict[tuple[str, str], tuple[str, dict[str, Any]]]:
    found = {}
    for recorder in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
        with contextlib.suppress(AttributeError, KeyError):
            dump = json.loads(getattr(torch._C._distributed_c10d, recorder)(False, True))
            for uid, status in dump["pg_status"].items():
                found[recorder, uid] = (dump["pg_config"][uid]["name"], status)
    return found


def retire() -> None:
    """Ignore from now on all the process groups that have been used so far."""
    _retired.update(_recorded())


def entered() -> dict[str, int]:
    """How many operations this process has begun, by group."""
    groups = _groups()
    counts = {name: begun for name, (begun, _) in ray_backend.progress().items() if name in groups}
    for name, group in groups.items():
        if name not in counts:
            try:
                counts[name] = group._get_sequence_number_for_group()
            except (AttributeError, RuntimeError):
                counts[name] = next(_unknown)  # So it never looks as if nothing had happened.
    return counts


def pending() -> dict[str, int]:
    """The groups with an unfinished collective, each with the number of its last finished one."""
    counts = dict(ray_backend.progress())
    for key, (name, status) in sorted(_recorded().items(), key=lambda item: int(item[0][1])):
        if key not in _retired:
            counts[name] = (
                int(status["last_enqueued_collective"]),
                int(status["last_completed_collective"]),
            )
    live = _groups()
    return {name: done for name, (begun, done) in counts.items() if begun > done and name in live}


def waiting_in() -> dict[str, list[int]]:
    """The groups with an unfinished collective, each with its members."""
    groups = _groups()
    return {name: dist.get_process_group_ranks(groups[name]) for name in pending()}
