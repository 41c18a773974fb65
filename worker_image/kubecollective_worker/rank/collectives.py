"""Tracks the collectives that one call starts on one rank, until they have ended."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch.distributed as dist

from kubecollective_worker import backends
from kubecollective_worker.contracts.calls import Tally
from kubecollective_worker.contracts.ranks import RankInfo
from kubecollective_worker.process_groups import gpus, models, optimizer_steps, progress
from kubecollective_worker.process_groups.tracking import Tracker

#: The record of a collective's end may lag by a moment.
_LAG_POLLS = 25
#: How long the collectives that all ranks began in a failed step may take to end.
_DRAIN_SECONDS = 30.0
_EARLY = [backend for backend in backends.ALL if backend.returns_early]


class CallCollectives:
    def __init__(
        self,
        groups: Callable[[], Mapping[str, Any]] = progress.groups,
        check_links: Callable[[], None] = lambda: None,
    ) -> None:
        """`groups` gives the role's process groups by name. `check_links` raises if one failed."""
        self.groups, self._check_links = groups, check_links
        #: Whether the call may have left work on the rank's GPUs.
        self.gpu_busy = False
        self._before: Mapping[str, int] = {}
        self._tracker: Tracker

    def formed(self, tracker: Tracker) -> None:
        self._tracker = tracker

    def begin(self, info: RankInfo, call_id: str) -> None:
        self._tracker.begin_call(call_id)
        optimizer_steps.begin_call(call_id)
        self._before = progress.entered(self.groups())
        self.gpu_busy = bool(info.gpus)

    def wait(self, info: RankInfo, seconds: float) -> None:
        """Wait up to `seconds` for the GPUs. Raises if a collective or a GPU has failed."""
        if not (self.gpu_busy and gpus.wait(info, seconds)):
            return
        self.gpu_busy = False
        try:
            self._check_links()
            for backend, (name, group) in itertools.product(_EARLY, self.groups().items()):
                if error := backend.error(group):
                    raise dist.DistBackendError(f"the process group {name!r} failed: {error}")
        finally:
            for backend in _EARLY:  # What is left has failed, or was refused.
                backend.recorder.ignore_unfinished()

    def mid_step(self, error: BaseException) -> bool:
        return models.mid_step(self.groups(), error)

    def reset_models(self) -> None:
        """Wait until no collective writes to the models' buffers, and reset them."""
        groups, deadline = self.groups(), time.monotonic() + _DRAIN_SECONDS
        while progress.pending(groups) and time.monotonic() < deadline:
            time.sleep(0.002)
        models.reset(groups)

    def check_threads(self) -> None:
        self._tracker.check_threads()

    def end(self) -> None:
        self._tracker.begin_call("")

    def tallies(self) -> dict[str, Tally]:
        return self._tracker.tallies()

    def entered(self, tallies: Mapping[str, Tally]) -> dict[str, int]:
        """How many operations the call has begun in each group that it used, by torch's count."""
        counts = progress.entered(self.groups())
        begun = {name: count - self._before.get(name, 0) for name, count in counts.items()}
        left_to_threads = {
            name
            for name, tally in tallies.items()
            if not tally.used and self._tracker.tallied(name, begun.get(name, 0))
        }
        return {name: n for name, n in begun.items() if n and name not in left_to_threads}

    def unfinished(self, entered: Mapping[str, int]) -> frozenset[str]:
        """The groups of `entered` in which an operation may not have met its peers yet.

        On NCCL that is all of them: even a broadcast that has ended may wait in a buffer. Those
        whose tallies count collectives are left out, as the tallies say more.
        """
        groups = {
            name: group
            for name, group in self.groups().items()
            if name in entered and not self._tracker.tallied(name, entered[name])
        }
        queued = {
            name for name in groups for backend in _EARLY if backend.implementations(groups[name])
        }
        others = groups.keys() - queued
        for _ in range(_LAG_POLLS):
            if not (others and (others := others.intersection(progress.pending(groups)))):
                break
            time.sleep(0.002)
        return frozenset(queued | others)
