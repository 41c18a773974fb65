"""Reads torch's flight recorder, which counts each process group's begun and ended collectives.

None of this is public in torch, so each formation proves that the counting works.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kubecollective_worker.contracts.progress import is_tracked

_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_TIMING_VARIABLE = "TORCH_NCCL_ENABLE_TIMING"
#: The name of one of torch's recorders, and that recorder's own number for a process group.
_Key = tuple[str, str]


class Counts(NamedTuple):
    """The numbers of a group's latest collective, and of its latest finished one."""

    begun: int
    ended: int


class Timings(NamedTuple):
    """A backend's latest collectives."""

    #: When each began, in seconds since 1970, and its seconds, or None if it has not finished.
    #: Time in which several ran at once is counted for only one of them. A send or a receive
    #: has NaN: it may be posted long before it is waited for.
    collectives: Sequence[tuple[float, float | None]] = ()
    #: The record of older ones has been overwritten. 0 if none has.
    known_since: float = 0.0


def variables(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """What turns the recorder on, unless the user has sized it. Before torch 2.11 it is off.

    NCCL times its collectives on the GPU only if it is asked to.
    """
    size = {} if any(map(environment.get, _SIZE_VARIABLES)) else {_SIZE_VARIABLES[0]: "2000"}
    timing = is_tracked(environment) and _TIMING_VARIABLE not in environment
    return size | ({_TIMING_VARIABLE: "1"} if timing else {})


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
            for number, status in _dump(implementation, False, True).get("pg_status", {}).items()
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

    def timings(self, since: float, on_gpu: bool) -> Timings:
        """The collectives since then. Only the GPU's own clock can time those that it queues."""
        collectives: list[tuple[float, float | None]] = []
        overwritten: list[float] = []
        for implementation in self._implementations:
            entries = _dump(implementation, True, False, _times_of_entry).get("entries", ())
            if entries and entries[0].number:
                overwritten.append(entries[0].began)
            busy_until, timed = 0.0, any(entry.gpu_seconds is not None for entry in entries)
            for entry in entries:
                seconds = entry.gpu_seconds
                if entry.is_message:
                    seconds = math.nan
                elif entry.ended and not on_gpu:
                    seconds = max(entry.ended - max(entry.began, busy_until), 0.0)
                    busy_until = max(entry.ended, busy_until)
                elif timed and entry.retired and seconds is None:  # It was timed with its batch.
                    seconds = 0.0
                if entry.began >= since:
                    collectives.append((entry.began, seconds))
        return Timings(collectives, max(overwritten, default=0.0))

    def _name(self, key: _Key) -> str | None:
        """A process group's name, from a collective's record. Cached, as reading those is slow."""
        if key not in self._names:
            for entry in _dump(key[0], True, True).get("entries", ()):
                self._names[key[0], str(entry["pg_id"])] = entry["process_group"][0]
        return self._names.get(key)


class _Entry(NamedTuple):
    number: int
    began: float
    ended: float
    gpu_seconds: float | None
    retired: bool
    is_message: bool


def _times_of_entry(fields: dict[str, Any]) -> Any:
    """Shrink each entry as it is parsed, or thousands of them would set off garbage collections."""
    if "time_created_ns" not in fields:
        return fields
    ended, duration = fields.get("time_discovered_completed_ns"), fields.get("duration_ms")
    return _Entry(
        fields["record_id"],
        fields["time_created_ns"] / 1e9,
        (ended or 0) / 1e9,
        None if duration is None else duration / 1e3,
        fields.get("retired", False),
        fields.get("is_p2p", False),
    )


def _dump(
    implementation: str,
    with_entries: bool,
    only_unfinished: bool,
    convert: Callable[[dict[str, Any]], Any] | None = None,
) -> dict[str, Any]:
    """Empty if this torch has no such recorder."""
    import torch

    c10d = torch._C._distributed_c10d
    try:
        if implementation == "gloo":
            text = c10d._dump_fr_trace_json(with_entries, only_unfinished)
        elif implementation == "nccl":  # as it was up to torch 2.14
            text = c10d._dump_nccl_trace_json(with_entries, only_unfinished)
        else:
            text = c10d._dump_fr_trace_json(with_entries, only_unfinished, implementation)
    except (AttributeError, TypeError):
        return {}
    return dict(json.loads(text, object_hook=convert))
