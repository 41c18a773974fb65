"""The class that a script uses. docs/snapshots.md is its manual."""

from __future__ import annotations

import math
import operator
import os
import weakref
from collections.abc import Generator, Iterator
from typing import Any

from kubecollective_worker.rank import training
from kubecollective_worker.rank.state import checkpoints as durable
from kubecollective_worker.rank.state import loop
from kubecollective_worker.rank.state.batches import Batches, Order, length_of
from kubecollective_worker.rank.state.capture import stateful
from kubecollective_worker.rank.state.checkpoints import Checkpoints
from kubecollective_worker.rank.state.generators import GLOBAL_GENERATORS
from kubecollective_worker.rank.state.start import Position
from kubecollective_worker.rank.state.world import World


class State:
    """The objects that training must not lose, such as `State(model=model, optimizer=optimizer)`.

    Each has `state_dict` and `load_state_dict`, or is a `torch.Generator`. The global random
    generators are included. Every rank makes one with the same names, and runs the same steps.

    `checkpoints` names durable ones to fall back on: a folder that all pods share, or a
    `Checkpoints` for a format of your own.
    """

    def __init__(
        self, *, checkpoints: str | os.PathLike[str] | Checkpoints | None = None, **objects: Any
    ) -> None:
        self._objects = {name: stateful(name, value) for name, value in objects.items()}
        self._objects |= GLOBAL_GENERATORS
        if isinstance(checkpoints, str | os.PathLike):
            checkpoints = durable.in_folder(checkpoints, self._objects)
        elif not isinstance(checkpoints, Checkpoints | None):
            raise TypeError(
                f"checkpoints must be a folder or a kc.Checkpoints, not {checkpoints!r}"
            )
        self._checkpoints, self._position = checkpoints, Position()
        self._number = loop.next_number(self._objects)
        #: The iterator of the latest loop.
        self._driver: weakref.ref[Generator[int]] | None = None
        self._in_step = self._before_first_step = False
        #: Multiply a batch's mean loss by this, so that uneven shares of `batches` count evenly.
        self.loss_scale = 1.0

    @property
    def step(self) -> int:
        """The number of steps that are done. Within a loop, that is the number of this step."""
        return self._position.step

    @property
    def snapshot_step(self) -> int | None:
        """The step of the latest snapshot that is known to be whole."""
        return self._position.snapshot_step

    def steps(self, total: int | None = None) -> Iterator[int]:
        """Restore, and then count from `step` up to `total`, as `range` does, or without end.

        Snapshots are taken between steps. A later loop goes on from where this one has ended.
        """
        if total is not None and operator.index(total) < 0:
            raise ValueError(f"{total} is not a number of steps")
        if earlier := self._driver and self._driver():
            earlier.close()  # A traceback, as in a notebook, can keep a loop that was left.
        driver = self._steps(math.inf if total is None else total)
        self._driver = weakref.ref(driver)
        next(driver)  # Restores now, before a `zip` or the script makes an iterator of a loader.
        return driver

    def batches(
        self,
        dataset: Any,
        global_batch: int,
        *,
        epochs: int | None = 1,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        **loader_options: Any,
    ) -> Iterator[Any]:
        """This rank's share of each step's `global_batch` samples, which no world size changes.

        Alone it is a loop like `steps`, over `epochs` in all, or with None, without end. Within
        `steps` it gives that step's batch. `loader_options` are those of torch's `DataLoader`.
        """
        order = Order(length_of(dataset), global_batch, shuffle, seed, drop_last)
        if epochs is not None and operator.index(epochs) < 1:
            raise ValueError(f"epochs must be at least 1, or None, not {epochs}")
        total = None if epochs is None else epochs * order.steps_per_epoch
        if self._position.is_known and total is not None and self.step >= total:
            raise ValueError(
                f"the {total} steps of epochs={epochs} are done. It counts from step 0: give all "
                "epochs to one call, or None"
            )
        return self._batches(Batches(dataset, order, loader_options), total)

    def save(self) -> None:
        """Write a durable checkpoint. Every rank calls it: last in a step, or outside the loop."""
        if not (self._checkpoints and self._checkpoints.save):
            raise ValueError(
                "give kc.State a folder as `checkpoints`, or a Checkpoints with `save`"
            )
        self._checkpoints.save(self.step + self._in_step)

    def _steps(self, total: float) -> Generator[int]:
        running = loop.Loop(self._objects, self._number, self._checkpoints, self._position)
        try:
            self._before_first_step = True
            yield self.step
            self._before_first_step = False
            while self.step < total:
                self._in_step = True
                yield self.step
                self._in_step = False
                self._position.step += 1
                training.step(self.step)
                if self.step < total:
                    running.between_steps()
            running.finish()
        finally:
            running.close(within_step=self._in_step)
            self._in_step = self._before_first_step = False

    def _batches(self, batches: Batches, total: int | None) -> Iterator[Any]:
        if self._before_first_step:
            raise RuntimeError("a step must begin before its batch: put state.steps first in zip")
        for step in self._steps_of_other_loop(total) if self._in_step else self.steps(total):
            world = World()
            batch, self.loss_scale = batches.get(step, world.rank, world.size)
            yield batch

    def _steps_of_other_loop(self, total: int | None) -> Iterator[int]:
        given = None
        while self._in_step and (total is None or self.step < total):
            if self.step == given:
                raise RuntimeError(
                    "state.batches has one batch for each step: split it to accumulate"
                )
            yield (given := self.step)
