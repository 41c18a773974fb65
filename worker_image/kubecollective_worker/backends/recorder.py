"""Reads torch's flight recorder, which counts each process group's begun and ended collectives.

None of this is public in torch, so each formation proves that the counting works.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
#: The name of one of torch's recorders, and that recorder's own number for a process group.
_Key = tuple[str, str]


class Counts(NamedTuple):
    """The numbers of a group's latest collective, and of its latest finished one."""

    begun: int
    ended: int


def variables(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """What turns the recorder on, unless the user has sized it. Before torch 2.11 it is off."""
    return {} if any(map(environment.get, _SIZE_VARIABLES)) else {_SIZE_VARIABLES[0]: "2000"}


def attach(group: Any) -> Any:
    """Record a group that torch did not make. Keep the result, and `remove()` it in the end.

    Where torch has no hook for this, its backends record by themselves, and the result is None.
    """
    import torch

    hook = getattr(torch._C._distributed_c10d, "FlightRecorderHook", None)
    if hook is None or type(group) is not torch.distributed.ProcessGroup:
        return None  # The hook sees nothing of a subclass, such as the `ray` backend's.
    return hook.attach(group, list(range(group.size())))


class FlightRecorder:
    """The records of one library. torch keeps one recorder for each implementation of it."""

    def __init__(self, *implementations: str) -> None:
        self._implementations = implementations
        self._names: dict[_Key, str] = {}
        self._ignored: dict[_Key, int] = {}

    def counts(self) -> dict[_Key, Counts]:
        return {
            (implementation, number): Counts(
                int(status["last_enqueued_collective"]), int(status["last_completed_collective"])
            )
            for implementation in self._implementations
            for number, status in _dump(implementation, False).get("pg_status", {}).items()
        }

    def pending(self) -> dict[str, int]:
        """For each process group with an unfinished collective, its last finished number."""
        return {
            name: ended
            for key, (begun, ended) in self.counts().items()
            if begun > max(ended, self._ignored.get(key, ended)) and (name := self._name(key))
        }

    def ignore_unfinished(self) -> None:
        """Stop reporting the collectives that are unfinished now.

        The recorder never forgets one that failed, or whose arguments the backend refused.
        """
        self._ignored |= {
            key: begun for key, (begun, ended) in self.counts().items() if begun > ended
        }

    def _name(self, key: _Key) -> str | None:
        """A process group's name, from a collective's record. Cached, as reading those is slow."""
        if key not in self._names:
            for entry in _dump(key[0], True).get("entries", ()):
                self._names[key[0], str(entry["pg_id"])] = entry["process_group"][0]
        return self._names.get(key)


def _dump(implementation: str, with_unfinished: bool) -> dict[str, Any]:
    """Empty if this torch has no such recorder."""
    import torch

    c10d = torch._C._distributed_c10d
    try:
        if implementation == "gloo":
            text = c10d._dump_fr_trace_json(with_unfinished, True)
        elif implementation == "nccl":  # as it was up to torch 2.14
            text = c10d._dump_nccl_trace_json(with_unfinished, True)
        else:
            text = c10d._dump_fr_trace_json(with_unfinished, True, implementation)
    except (AttributeError, TypeError):
        return {}
    return dict(json.loads(text))
