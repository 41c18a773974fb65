"""The `ray` backend, as the runtime sees it. Its collectives are in the package `ray_backend`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from kubecollective_worker import ray_backend
from kubecollective_worker.backends.base import Backend, GroupOptions, named_groups
from kubecollective_worker.backends.recorder import Counts, Timings


class Ray(Backend):
    """It counts its own collectives, and needs no flight recorder."""

    name = "ray"

    def create_group(
        self, options: GroupOptions, on_abort: Callable[[Callable[[], None]], None]
    ) -> Any:
        group = ray_backend.create(options.store, options.rank, options.size, options.timeout)
        on_abort(lambda: ray_backend.abort(group))
        return group

    def abort_named_groups(self) -> None:
        for group in named_groups().values():
            if group.name() == self.name:
                ray_backend.abort(group)

    def chosen_transport(self, group: Any) -> str:
        return group.transport or ""

    def counts(self) -> Mapping[Hashable, Counts]:
        return {name: Counts(*counts) for name, counts in ray_backend.progress().items()}

    def pending(self) -> dict[str, int]:
        counts = ray_backend.progress().items()
        return {name: ended for name, (begun, ended) in counts if begun > ended}

    def timings(self, since: float) -> Timings:
        latest = ray_backend.LATEST_COLLECTIVES.copy()
        known_since = latest[0][0] if len(latest) == latest.maxlen else 0.0
        return Timings([each for each in latest if each[0] >= since], known_since)
