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
#: A recorder, and its own number for a process group.
_Id = tuple[str, str]
#: None for a group of an earlier epoch: the recorder never forgets, and names are reused.
_names: dict[_Id, str | None] = {}
_standalone: dict[str, Any] = {}


def _groups() -> dict[str, Any]:
    named = dict(dist.distributed_c10d._world.pg_names)
    return {name: group for group, name in named.items()} | _standalone


def follow(group: Any) -> None:
    """Count a role's own communicator too, though it is not among torch's named groups."""
    _standalone.clear()
    if group is not None:
        _standalone[group.group_name] = group


def _dump(recorder: str, with_collectives: bool) -> dict[str, Any]:
    return dict(json.loads(getattr(torch._C._distributed_c10d, recorder)(with_collectives, True)))


def _unfinished() -> dict[_Id, int]:
    """The recorder's groups that have an unfinished collective, each with its last finished one."""
    found = {}
    for recorder in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
        with contextlib.suppress(AttributeError, KeyError):
            for uid, status in _dump(recorder, False)["pg_status"].items():
                done = int(status["last_completed_collective"])
                if int(status["last_enqueued_collective"]) > done:
                    found[recorder, uid] = done
    return found


def _name(group: _Id) -> str | None:
    """Only the record of a collective has its group's name. Reading those is slow, so once."""
    if group not in _names:
        for entry in _dump(group[0], True).get("entries", ()):
            _names.setdefault((group[0], str(entry["pg_id"])), entry["process_group"][0])
    return _names.get(group)


def retire() -> None:
    """Ignore from now on the collectives that are unfinished now."""
    _names.update(dict.fromkeys(_unfinished()))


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
    found = {name: done for name, (begun, done) in ray_backend.progress().items() if begun > done}
    found |= {name: done for group, done in _unfinished().items() if (name := _name(group))}
    live = _groups()
    return {name: done for name, done in found.items() if name in live}


def waiting_in() -> dict[str, list[int]]:
    """The groups with an unfinished collective, each with its members."""
    groups = _groups()
    return {name: dist.get_process_group_ranks(groups[name]) for name in pending()}
