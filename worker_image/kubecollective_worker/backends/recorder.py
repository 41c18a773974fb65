"""Reads torch's flight recorder, which counts each process group's begun and ended collectives.

None of this is public in torch, so each formation proves that the counting works.
"""

from __future__ import annotations

import gc
import json
import math
import os
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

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


def is_on(implementation: str) -> bool:
    """Whether its recorder is sure to be on. Only NCCL reads the second variable."""
    names = _SIZE_VARIABLES if implementation.startswith("nccl") else _SIZE_VARIABLES[:1]
    sizes = list(filter(None, map(os.environ.get, names)))
    return bool(sizes) and all(size.isdecimal() and int(size) > 0 for size in sizes)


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

    def timings(self, since: float, on_gpu: bool) -> Timings:
        """The collectives since then. Only the GPU's own clock can time those that it queues."""
        collectives: list[tuple[float, float | None]] = []
        overwritten: list[float] = []
        for implementation in self._implementations:
            entries = _entries(implementation)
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
            for entry in _dump(key[0], True).get("entries", ()):
                self._names[key[0], str(entry["pg_id"])] = entry["process_group"][0]
        return self._names.get(key)


class _Entry(NamedTuple):
    number: int
    began: float
    ended: float
    gpu_seconds: float | None
    retired: bool
    is_message: bool


def _entries(implementation: str) -> list[_Entry]:
    """All that the recorder holds. As a pickle that takes a third of the time that JSON takes."""
    dump = _ask(implementation, "", True, False, False)  # with no stacks, and the finished ones too
    collecting = gc.isenabled()
    gc.disable()  # So many short-lived containers would set off a full collection now and then.
    try:
        return list(map(_entry, pickle.loads(dump).get("entries", ()))) if dump else []
    finally:
        if collecting:
            gc.enable()


def _entry(fields: Mapping[str, Any]) -> _Entry:
    ended, duration = fields.get("time_discovered_completed_ns"), fields.get("duration_ms")
    return _Entry(
        fields["record_id"],
        fields["time_created_ns"] / 1e9,
        (ended or 0) / 1e9,
        None if duration is None else duration / 1e3,
        fields.get("retired", False),
        fields.get("is_p2p", False),
    )


def _dump(implementation: str, with_entries: bool) -> dict[str, Any]:
    """The groups' counts, and perhaps the entries of the unfinished collectives."""
    return dict(json.loads(_ask(implementation, "_json", with_entries, True) or "{}"))


def _ask(implementation: str, suffix: str, *options: bool) -> bytes | None:
    """Call one of torch's functions that dump a recorder. None if this torch has no such one."""
    import torch

    kind = "nccl" if implementation == "nccl" else "fr"  # "nccl" is as it was up to torch 2.14.
    which = () if implementation in ("gloo", "nccl") else (implementation,)
    try:
        dump = getattr(torch._C._distributed_c10d, f"_dump_{kind}_trace{suffix}")
        return cast("bytes", dump(*options, *which))
    except (AttributeError, TypeError):
        return None
