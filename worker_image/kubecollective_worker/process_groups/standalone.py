"""Process groups that are independent of torch's default one.

`new_group` takes its members from the default group, and dies with it. These are built from a
store alone. They stay out of torch's table of names, which is the list of what
`destroy_process_group()` shuts down, and keep their rows in the tables that collectives read.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from torch.distributed import distributed_c10d as c10d

from kubecollective_worker.backends import Backend, recorder
from kubecollective_worker.backends.base import GroupOptions

_TABLES = ("_pg_map", "_pg_group_ranks", "_pg_backend_config")

_lock = threading.Lock()
_live: list[Standalone] = []


class _Table(dict[Any, Any]):
    """Replaces a table of torch's, so that clearing it keeps the standalone groups' rows."""

    def clear(self) -> None:
        for group in self.keys() - {each.group for each in _live}:
            del self[group]


class Standalone:
    """One standalone group. `abort` works from any thread, on Gloo even during `connect`."""

    def __init__(self) -> None:
        self.group: Any = None
        self._aborts: list[Callable[[], None]] = []
        #: Two threads must not abort or free one NCCL communicator at once.
        self._aborting = threading.Lock()
        self._recording: Any = None

    def connect(self, backend: Backend, options: GroupOptions) -> None:
        group = backend.create_group(options, self._aborts.append)
        group._set_group_name(options.name)
        self._recording = recorder.attach(group)
        self.group = group
        ranks = {rank: rank for rank in range(options.size)}
        rows = ((backend.name, options.store), ranks, str(c10d.BackendConfig(backend.name)))
        with _lock:
            _live.append(self)
            for table, row in zip(_TABLES, rows, strict=True):
                if not isinstance(getattr(c10d, table), _Table):
                    setattr(c10d, table, _Table(getattr(c10d, table)))
                getattr(c10d, table)[group] = row

    def abort(self) -> None:
        with self._aborting:
            for abort in self._aborts:
                abort()

    def close(self) -> None:
        with self._aborting:
            group, self.group = self.group, None
            recording, self._recording = self._recording, None
            self._aborts.clear()
        with _lock:
            if self in _live:
                _live.remove(self)
            for table in _TABLES:
                getattr(c10d, table).pop(group, None)
        if group is not None:
            group.shutdown()
        if recording:
            recording.remove()
