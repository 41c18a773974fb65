"""Combines the results of very many Ray tasks, moving as little data as possible.

To "fold" is to combine several results into one. Large results are folded by tasks on the node that
holds them, and only the nodes' partial results cross the network, up a tree. Small results are
already in the driver, where Ray keeps them, and are folded there.

A fold is a stateless task, so Ray can rerun it after a worker dies and nothing counts twice. For
that Ray keeps each result's lineage, which takes memory in the driver. So the work goes in rounds:
each ends by fetching its result to the driver, which lets Ray drop the lineage.
"""

from __future__ import annotations

import collections
import copy
import functools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import ray
from ray.experimental import get_local_object_locations
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

T = TypeVar("T")

_ROUND_INPUTS = 2048  # how many large inputs a round takes
_FOLD_BATCH = 32  # results on one node that start a fold task, if the window is large enough
_FAN_IN = 4  # of the tree across nodes
_CPUS_PER_FOLD = 4  # each concurrent fold takes a worker process, which is slow to start
_FIRST_WINDOW = 32  # refs pending at once, until the size of a result is known
_STORE_FRACTION = 0.25  # of the cluster's object stores, for results not yet folded
_WAIT_SECONDS = 0.02
_SMALL_BYTES = 100 << 10  # by default, Ray sends results up to this size to the driver
_LOCATION_SECONDS = 1.0
_EMPTY: Any = object()


def aggregate(
    object_refs: Iterable[ray.ObjectRef[T]],
    combine: Callable[[T, T], T],
    *,
    initial: T = _EMPTY,
    max_pending: int = 1024,
) -> T:
    """Return the combination of all the values, each counted once.

    `combine` must be associative and commutative. It may change and return its first argument.
    At most `max_pending` refs are taken from the iterable and not yet folded, and fewer if their
    values would crowd the object stores. `initial` is counted once, and allows an empty iterable.
    """
    if not callable(combine):
        raise TypeError(f"combine must be a function of two values, not {type(combine).__name__}.")
    if max_pending < 2:
        raise ValueError(f"max_pending must be at least 2, not {max_pending}.")
    total: T = _Aggregation(iter(object_refs), combine, initial, max_pending).run()
    if total is _EMPTY:
        raise ValueError("There is nothing to aggregate. Pass `initial` to allow that.")
    return total


class _Aggregation:
    """The state of one `aggregate` call."""

    def __init__(
        self,
        source: Iterator[Any],
        combine: Callable[[Any, Any], Any],
        initial: Any,
        max_pending: int,
    ) -> None:
        self._source: Iterator[Any] | None = source
        self._combine = combine
        self._total = initial if initial is _EMPTY else copy.deepcopy(initial)
        self._max_pending = max_pending
        self._largest_bytes = 0
        self._wait_for_locations = True
        self._in_round = 0
        self._pending_count = 0  # inputs and partial results that are not yet folded
        self._unfinished: collections.Counter[Any] = collections.Counter()  # a ref may repeat
        self._folds: dict[Any, tuple[str, int]] = {}  # each running fold's node and input count
        self._waiting: dict[str, list[Any]] = collections.defaultdict(list)  # by node

    def run(self) -> Any:
        while self._source is not None or self._pending_count:
            self._take_inputs()
            if self._unfinished:
                self._collect_finished()
                self._fold_on_nodes(at_least=max(2, min(_FOLD_BATCH, self._window() // 4)))
            elif not self._fold_on_nodes(at_least=2):
                self._fold_across_nodes()
        return self._total

    def _take_inputs(self) -> None:
        window = self._window()
        while (
            self._source is not None
            and self._pending_count < window
            and self._in_round < _ROUND_INPUTS
        ):
            ref = next(self._source, _EMPTY)
            if ref is _EMPTY:
                self._source = None
            elif isinstance(ref, ray.ObjectRef):
                self._unfinished[ref] += 1
                self._pending_count += 1
            else:
                raise TypeError(f"aggregate takes ObjectRefs, and got {type(ref).__name__}.")

    def _window(self) -> int:
        """How many refs may be pending at once, given the largest result so far."""
        if not self._largest_bytes:
            return min(self._max_pending, _FIRST_WINDOW)
        return min(
            self._max_pending,
            max(2, int(self._store_bytes * _STORE_FRACTION / self._largest_bytes)),
        )

    def _collect_finished(self) -> None:
        """Wait for some results. Queue the large ones by node, and fold the rest in the driver."""
        refs = list(self._unfinished)
        wanted = max(1, len(refs) // 4)
        ready, rest = ray.wait(refs, num_returns=wanted, timeout=_WAIT_SECONDS, fetch_local=False)
        if rest:
            ready += ray.wait(rest, num_returns=len(rest), timeout=0, fetch_local=False)[0]
        locations, in_driver = self._locate(ready), []
        for ref in ready:
            copies = [ref] * self._unfinished.pop(ref)
            location = locations.get(ref, {})
            self._largest_bytes = max(self._largest_bytes, location.get("object_size") or 1)
            fold = self._folds.pop(ref, None)
            if fold:
                self._pending_count -= fold[1] - 1
            if nodes := location.get("node_ids"):
                self._waiting[nodes[0]] += copies
                self._in_round += 0 if fold else len(copies)
            else:
                in_driver += copies  # small, or an error, which `ray.get` then raises
        self._fold_in_driver(in_driver)

    def _locate(self, refs: list[Any]) -> dict[Any, dict[str, Any]]:
        """The locations of finished results. Ray may learn a large one's node a moment late.

        It never does if the node has died, or if Ray is set to send larger results to the driver.
        So after one wait has timed out, later calls do not wait.
        """
        deadline = time.monotonic() + _LOCATION_SECONDS
        locations: dict[Any, dict[str, Any]] = get_local_object_locations(refs)
        while self._wait_for_locations and (
            late := [r for r in locations if _location_pending(locations[r])]
        ):
            time.sleep(0.001)
            locations |= get_local_object_locations(late)
            self._wait_for_locations = time.monotonic() < deadline
        return locations

    def _fold_on_nodes(self, at_least: int) -> bool:
        """Start a fold on each free node with `at_least` results. Return whether any started."""
        busy = collections.Counter(node for node, _ in self._folds.values())
        full = [
            node
            for node, refs in self._waiting.items()
            if len(refs) >= at_least
            and busy[node] < max(1, self._cpus.get(node, 0) // _CPUS_PER_FOLD)
        ]
        for node in full:
            self._start_fold(node, self._waiting.pop(node))
        return bool(full)

    def _fold_across_nodes(self) -> None:
        """Combine the nodes' results, one from each: in tasks, or in the driver if they are few.

        Call it only once each node has one result, and the round accepts no more inputs.
        """
        results = [(node, ref) for node, (ref,) in self._waiting.items()]
        self._waiting.clear()
        if len(results) <= _FAN_IN:
            self._fold_in_driver([ref for _, ref in results])
            self._in_round = 0
            return
        for start in range(0, len(results), _FAN_IN):
            nodes, refs = zip(*results[start : start + _FAN_IN], strict=True)
            self._start_fold(nodes[0], list(refs))

    def _start_fold(self, node: str, refs: list[Any]) -> None:
        on_node = NodeAffinitySchedulingStrategy(node, soft=True)  # elsewhere, if the node has died
        ref = self._task.options(scheduling_strategy=on_node).remote(*refs)
        self._folds[ref] = (node, len(refs))
        self._unfinished[ref] = 1

    def _fold_in_driver(self, refs: list[Any]) -> None:
        for value in ray.get(refs):
            first = self._total is _EMPTY
            self._total = copy.deepcopy(value) if first else self._combine(self._total, value)
        self._pending_count -= len(refs)

    @functools.cached_property
    def _cpus(self) -> dict[str, float]:
        return {node["NodeID"]: node["Resources"].get("CPU", 0) for node in ray.nodes()}

    @functools.cached_property
    def _store_bytes(self) -> float:
        return float(ray.cluster_resources().get("object_store_memory", 0))

    @functools.cached_property
    def _task(self) -> Any:
        combine = self._combine

        def fold(first: Any, *rest: Any) -> Any:  # nested, so workers need no import
            # The copy is writable, which an array in the object store is not.
            return functools.reduce(combine, rest, copy.deepcopy(first))

        # No CPU: the tasks that make the inputs may hold them all.
        return ray.remote(num_cpus=0, max_retries=10)(fold)


def _location_pending(location: dict[str, Any]) -> bool:
    known = location["node_ids"] or location.get("did_spill")
    return not known and (location["object_size"] or 0) > _SMALL_BYTES
