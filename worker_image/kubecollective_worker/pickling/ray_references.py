"""Passes Ray's object references and actor handles to the ranks, so that Ray can count them.

Ray counts a reference only while it travels in the arguments or the result of a task. One that is
pickled in any other way, as a call is, stays pinned until its process ends. So a call's pickle has
only the place of each in a list. For as long as the call runs, that list is in a small actor of the
caller's, from which each rank gets it as a task's result. An object is then freed once neither the
caller nor any rank refers to it, and a rank may keep it beyond the call.

The pickle names only Ray and the standard library, so a runtime of any release can load it.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
import uuid
from collections.abc import Callable, Iterator
from typing import Any

_NAMESPACE = "kubecollective"
_STORE_PREFIX = "kubecollective-references:"
_start_lock = threading.Lock()


class References:
    """The references in one call. Ray is imported only if there are any."""

    def __init__(self) -> None:
        self._values: list[Any] = []
        self._key = ""
        #: Loads as `_values`. A pickle holds one object only once, so a rank asks only once.
        self._fetched: _OnLoad | None = None

    def __len__(self) -> int:
        return len(self._values)

    def reduce(self, value: Any) -> tuple[Any, ...]:
        """Take a reference, and return what stands for it in the pickle, as `__reduce__` does."""
        if self._fetched is None:
            import ray

            self._key = uuid.uuid4().hex
            store = _OnLoad(ray.get_actor, _store_name(), _NAMESPACE)
            task = _OnLoad(
                operator.methodcaller("remote", self._key), _OnLoad(getattr, store, "get")
            )
            self._fetched = _OnLoad(ray.get, task)
        self._values.append(value)
        return operator.getitem, (self._fetched, len(self._values) - 1)

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        """Within this block, other processes of the Ray cluster can load the pickle."""
        if not self._values:
            yield
            return
        import ray

        with _start_lock:
            store = _store(_store_name())
        try:
            ray.get(store.put.remote(self._key, self._values))
            yield
        finally:
            if ray.is_initialized():
                store.drop.remote(self._key)

    def clear(self) -> None:
        """Let go of the references. A future or a traceback may keep their call for long."""
        self._values = []


def are_in(payload: bytes) -> bool:
    """Whether a call's pickle has any references."""
    return _STORE_PREFIX.encode() in payload


class _OnLoad:
    """Is unpickled as `function(*args)`."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._call = (function, args)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _store_name() -> str:
    """A driver that goes on to another cluster may get the same worker id, but not node id."""
    import ray

    context = ray.get_runtime_context()
    return f"{_STORE_PREFIX}{context.get_node_id()}:{context.get_worker_id()}"


@functools.lru_cache(maxsize=1)
def _store(name: str) -> Any:
    """Start this process's actor, on its node. Ray ends it with the process."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    class ReferenceStore:  # A local class travels by value, so its process needs only Ray.
        def __init__(self) -> None:
            self._lists: dict[str, list[Any]] = {}

        def put(self, key: str, references: list[Any]) -> None:
            self._lists[key] = references

        def get(self, key: str) -> list[Any]:
            return self._lists[key]

        def drop(self, key: str) -> None:
            self._lists.pop(key, None)

    node = ray.get_runtime_context().get_node_id()
    options = ray.remote(ReferenceStore).options(
        name=name,
        namespace=_NAMESPACE,
        num_cpus=0,
        max_restarts=-1,
        max_task_retries=-1,
        enable_task_events=False,
        scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=True),
    )
    return options.remote()
