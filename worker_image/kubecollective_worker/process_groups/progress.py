"""Counts the collectives that this process has begun and ended, in each of its process groups.

Operations that have begun are known from torch's sequence numbers, and those that have not ended
from the backends. Where a backend cannot tell, hangs go undetected until torch's own timeout.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from kubecollective_worker import backends
from kubecollective_worker.backends.base import named_groups

_unknown = itertools.count()
_standalone: dict[str, Any] = {}


def groups() -> dict[str, Any]:
    return named_groups() | _standalone


def has_had_group() -> bool:
    """Whether this process is in a process group, or has run a collective in an earlier one."""
    return dist.is_initialized() or any(backend.counts() for backend in backends.ALL)


def track_standalone(group: Any) -> None:
    """Count a role's own communicator too, though it is not among torch's named groups."""
    _standalone.clear()
    if group is not None:
        _standalone[group.group_name] = group


def entered(among: Mapping[str, Any]) -> dict[str, int]:
    """How many operations this process has begun, by group."""
    counts = {}
    for name, group in among.items():
        try:
            counts[name] = group._get_sequence_number_for_group()
        except (AttributeError, RuntimeError):
            counts[name] = next(_unknown)  # So it never looks as if nothing had happened.
    return counts


def pending(among: Mapping[str, Any] | None = None) -> dict[str, int]:
    """For each process group with an unfinished collective, its last finished number."""
    found = {name: done for backend in backends.ALL for name, done in backend.pending().items()}
    live = groups() if among is None else among
    return {name: done for name, done in found.items() if name in live}


def waiting_in() -> dict[str, list[int]]:
    """The groups with an unfinished collective, each with its members."""
    live = groups()
    return {name: dist.get_process_group_ranks(live[name]) for name in pending(live)}
