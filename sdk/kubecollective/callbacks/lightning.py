"""Snapshots for Lightning: `Trainer(callbacks=[SnapshotCallback()])`."""

from __future__ import annotations

import os
from typing import Any

from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.fabric.utilities.types import _Stateful
from lightning.pytorch import Callback
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.trainer import call

from kubecollective_worker.rank.state.trainers import TrainerSnapshots


class SnapshotCallback(Callback):
    """It restores a snapshot unless the checkpoint that `fit` has resumed from is newer.

    When the group is suspended, it writes a checkpoint to `ckpt_path`, if that is given.
    """

    def __init__(self, ckpt_path: str | os.PathLike[str] | None = None) -> None:
        self._ckpt_path = ckpt_path
        self._snapshots: TrainerSnapshots | None = None

    @property
    def snapshot_step(self) -> int | None:
        """The step of the latest snapshot that is known to be whole."""
        return self._snapshots.snapshot_step if self._snapshots else None

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        if isinstance(trainer.strategy, DeepSpeedStrategy):
            raise ValueError("SnapshotCallback cannot save DeepSpeed's state. Use DDP or FSDP2")
        connector = trainer._checkpoint_connector

        # No hook comes after Lightning has loaded all of a checkpoint, and before it loads data.
        def restore_and_end() -> None:
            del connector.resume_end
            self._begin(trainer, module)
            connector.resume_end()

        connector.resume_end = restore_and_end

    def on_train_start(self, trainer: Any, module: Any) -> None:
        assert self._snapshots
        if self._snapshots.has_restored:
            _skip_batches_that_are_done(trainer.fit_loop)
            self._snapshots.restore_generators()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        assert self._snapshots
        if not trainer.fit_loop._should_accumulate():
            self._snapshots.step_ended(trainer.global_step)
            # Resuming there would leave out what Lightning does at the end of an epoch.
            if not trainer.fit_loop.epoch_loop._num_ready_batches_reached():
                self._snapshots.between_steps()

    def on_train_end(self, *_: Any) -> None:
        if self._snapshots:
            self._snapshots.close()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()

    def _begin(self, trainer: Any, module: Any) -> None:
        objects = {"model": module, "trainer": _Progress(trainer)}
        objects |= {f"optimizer{i}": each for i, each in enumerate(trainer.optimizers)}
        path = self._ckpt_path
        save = None if path is None else lambda step: trainer.save_checkpoint(path)
        self._snapshots = TrainerSnapshots(objects, trainer.global_step, save)


class _Progress:
    """What a checkpoint of Lightning's has besides the model and the optimizers."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        trainer, data = self._trainer, self._trainer.datamodule
        state = {
            "loops": {"fit_loop": trainer.fit_loop.state_dict()},
            "callbacks": call._call_callbacks_state_dict(trainer),
            "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
        }
        for each in filter(None, (trainer.precision_plugin, data)):
            if own := each.state_dict():
                state[type(each).__qualname__] = own
        trainer.lightning_module.on_save_checkpoint(state)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        connector._loaded_checkpoint = state
        trainer.lightning_module.on_load_checkpoint(state)
        call._call_callbacks_load_state_dict(trainer, state)
        connector.restore_datamodule()
        connector.restore_precision_plugin_state()
        connector.restore_loops()
        connector.restore_lr_schedulers()


def _skip_batches_that_are_done(fit_loop: Any) -> None:
    """Lightning would begin the epoch's data again, unless its loaders have a state."""
    loaders, fetcher = fit_loop._combined_loader.flattened, fit_loop._data_fetcher
    if any(isinstance(loader, _Stateful) for loader in loaders):
        return
    for loader in loaders:
        _set_sampler_epoch(loader, fit_loop.epoch_progress.current.processed)
    iter(fetcher)
    for _ in range(fit_loop.epoch_loop.batch_progress.current.ready):
        next(fetcher)
    fetcher.fetched -= fit_loop.epoch_loop.batch_progress.current.ready  # Lightning adds them.
