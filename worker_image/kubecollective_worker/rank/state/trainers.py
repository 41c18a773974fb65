"""What the callbacks for trainers have in common. A trainer has its own loop and checkpoints."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from kubecollective_worker.contracts.snapshots import SNAPSHOTS_VARIABLE
from kubecollective_worker.rank import training
from kubecollective_worker.rank.state import loop
from kubecollective_worker.rank.state.capture import stateful
from kubecollective_worker.rank.state.checkpoints import Checkpoints
from kubecollective_worker.rank.state.generators import GLOBAL_GENERATORS, Accessors
from kubecollective_worker.rank.state.start import Position
from kubecollective_worker.snapshot_store.client import StoreClient


def is_elastic() -> bool:
    """Whether a snapshot may be restored at another world size."""
    return SNAPSHOTS_VARIABLE in os.environ and StoreClient().settings()[1].is_elastic


class TrainerSnapshots:
    def __init__(
        self, objects: Mapping[str, Any], loaded_step: int, save: Callable[[int], object] | None
    ) -> None:
        """Restore a snapshot, unless the trainer has loaded a checkpoint of a later step."""
        self._position = Position()
        #: A trainer draws random numbers on its way to the first step, so these are set after that.
        self._random_states: dict[str, Any] = {}
        given = {name: stateful(name, each) for name, each in objects.items() if each is not None}
        for name, each in GLOBAL_GENERATORS.items():
            given[name] = Accessors(each.state_dict, partial(self._random_states.__setitem__, name))
        checkpoints = Checkpoints(lambda: loaded_step or None, lambda step: None, save)
        self._loop = loop.Loop(given, loop.next_number(given), checkpoints, self._position)
        self.has_restored = self._position.snapshot_step is not None
        self._has_stepped = False

    @property
    def snapshot_step(self) -> int | None:
        return self._position.snapshot_step

    def restore_generators(self) -> None:
        """Call it where `between_steps` is called. Only the first call after a restore acts."""
        while self._random_states:
            name, state = self._random_states.popitem()
            GLOBAL_GENERATORS[name].load_state_dict(state)

    def step_ended(self, step: int) -> None:
        self._position.step, self._has_stepped = step, True
        training.step(step)

    def between_steps(self) -> None:
        if self._has_stepped:
            self._loop.between_steps()

    def close(self) -> None:
        self._loop.close()
