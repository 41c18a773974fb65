"""What the callbacks for trainers have in common. A trainer has its own loop and checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from kubecollective_worker.rank import training
from kubecollective_worker.rank.state import loop
from kubecollective_worker.rank.state.checkpoints import Checkpoints
from kubecollective_worker.rank.state.generators import GlobalGenerators
from kubecollective_worker.rank.state.loading import GENERATORS
from kubecollective_worker.rank.state.start import Position


class _LateGenerators(GlobalGenerators):
    """A trainer draws random numbers on its way to the first step, so these are set after that."""

    pending: dict[str, Any] | None = None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.pending = state

    def apply(self) -> None:
        if self.pending:
            super().load_state_dict(self.pending)
        self.pending = None


class TrainerSnapshots:
    def __init__(
        self, objects: Mapping[str, Any], loaded_step: int, save: Callable[[int], object] | None
    ) -> None:
        """Restore a snapshot, unless the trainer has loaded a checkpoint of a later step."""
        self._generators, self._position = _LateGenerators(), Position()
        given = {name: each for name, each in objects.items() if each is not None}
        given[GENERATORS] = self._generators
        checkpoints = Checkpoints(lambda: loaded_step or None, lambda step: None, save)
        self._loop = loop.Loop(given, loop.next_number(given), checkpoints, self._position)
        self.has_restored = self._position.snapshot_step is not None
        self._has_stepped = False

    @property
    def snapshot_step(self) -> int | None:
        return self._position.snapshot_step

    def restore_generators(self) -> None:
        """Call it where `between_steps` is called. Only the first call after a restore acts."""
        self._generators.apply()

    def step_ended(self, step: int) -> None:
        self._position.step, self._has_stepped = step, True
        training.step(step)

    def between_steps(self) -> None:
        if self._has_stepped:
            self._loop.between_steps()

    def close(self) -> None:
        self._loop.close()
