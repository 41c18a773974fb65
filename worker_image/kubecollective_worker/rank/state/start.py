"""Brings all ranks to one step before a loop: from a snapshot, a checkpoint, or as they are."""

from __future__ import annotations

import operator
import time
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from kubecollective_worker.contracts.snapshots import NO_SNAPSHOT, SnapshotId, StoreSettings
from kubecollective_worker.rank.state import fingerprints, loading
from kubecollective_worker.rank.state.capture import Stateful
from kubecollective_worker.rank.state.checkpoints import Checkpoints
from kubecollective_worker.rank.state.restore import MAX_FAILED_RESTORES, Stored
from kubecollective_worker.rank.state.world import World


@dataclass
class Position:
    """Where a `State` is. It outlives its loops."""

    #: The steps that are done.
    step: int = 0
    #: Whether a loop has begun, so that the objects are at `step`.
    is_known: bool = False
    #: The latest snapshot that is whole, and its step.
    snapshot: SnapshotId = NO_SNAPSHOT
    snapshot_step: int | None = None
    #: The epoch in which the latest loop was left within a step, if it was.
    left_in_epoch: int | None = None


def key_of(objects: Mapping[str, Stateful], number: int, world: World) -> str:
    """What tells this `State`'s snapshots from another's. It is the same at any world size.

    `number` counts the earlier ones with the same names, as for two phases of one model's training.
    """
    shapes = [
        (name, path, () if torch.nn.parameter.is_lazy(parameter) else tuple(parameter.shape))
        for name in sorted(objects)
        if isinstance(module := objects[name], torch.nn.Module)
        for path, parameter in module.named_parameters()
    ]
    own = fingerprints.digest(repr((sorted(objects), number, shapes)).encode())
    return f"{fingerprints.digest(repr(sorted(set(world.all_gather(own)))).encode()):x}"


class Start:
    def __init__(
        self,
        objects: Mapping[str, Stateful],
        checkpoints: Checkpoints | None,
        position: Position,
        world: World,
        epoch: int | None = None,
    ) -> None:
        """Every rank makes one, and calls one of its methods."""
        self._objects, self._checkpoints = objects, checkpoints
        self._position, self._world = position, world
        steps = set(world.all_gather(position.step if position.is_known else None))
        self._is_new = steps == {None}
        # If the role has formed again since, a failure has cut that step short, and not a `break`.
        is_torn = world.any(position.left_in_epoch not in (None, epoch))
        self._goes_on = len(steps) == 1 and not (self._is_new or is_torn)
        latest = (
            checkpoints.latest() if checkpoints and not world.rank and not self._goes_on else None
        )
        (newest,) = world.maximum(-1 if latest is None else operator.index(latest))
        self._durable_step = None if newest < 0 else newest

    def without_snapshots(self) -> None:
        if not self._goes_on:
            self._fall_back("")

    def with_snapshots(self, stored: Stored, settings: StoreSettings) -> None:
        if not self._goes_on and (why_not := self._restore(stored, settings)) is not None:
            self._fall_back(why_not)
        stored.keep_only(self._position.snapshot)

    def _restore(self, stored: Stored, settings: StoreSettings) -> str | None:
        """None if a snapshot was restored. Otherwise what to tell the user, if anything."""
        # In a warm role, a new State is new training, unless processes were lost since a snapshot,
        # or its loop had not ended when the role formed again.
        lost = [
            each
            for each in stored.snapshots
            if each.id.epoch < (settings.state_epoch if each.is_final else settings.epoch)
            or not self._is_new
        ]
        if not lost:
            return "there is no snapshot" * (settings.restarted and not stored.snapshots)
        if stored.failed_restores >= MAX_FAILED_RESTORES:
            return f"restoring a snapshot has failed {stored.failed_restores} times in a row"
        began, problems = time.monotonic(), []
        for snapshot in (each for each in lost if each.step >= (self._durable_step or 0)):
            if isinstance(reader := stored.open(snapshot), str):
                problems.append(f"the snapshot of step {snapshot.step} is not whole: {reader}")
                continue
            stored.begin_restore()
            loading.load(self._objects, reader, self._world)
            self._arrive(snapshot.step, snapshot.id, snapshot.step)
            seconds = time.monotonic() - began
            self._world.say(f"restored the snapshot of step {snapshot.step} in {seconds:.2f} s")
            return None
        return "; ".join(problems) or "the checkpoint is newer than any snapshot"

    def _fall_back(self, why: str) -> None:
        if self._checkpoints and self._durable_step is not None:
            loading_it = f"{why}. Loading" if why else "loading"
            self._world.say(f"{loading_it} the checkpoint of step {self._durable_step}")
            self._checkpoints.load(self._durable_step)
        elif not self._is_new:
            raise RuntimeError(
                f"the ranks have not all ended the same step, and {why or 'there is no snapshot'}. "
                "Build the objects and their kc.State again on every rank"
            )
        elif why:
            self._world.say(f"{why}, and there is no checkpoint. Starting at step 0")
        self._arrive(self._durable_step or 0, NO_SNAPSHOT, None)

    def _arrive(self, step: int, snapshot: SnapshotId, snapshot_step: int | None) -> None:
        vars(self._position).update(vars(Position(step, True, snapshot, snapshot_step)))
