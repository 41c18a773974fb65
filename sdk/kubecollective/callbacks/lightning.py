"""Snapshots for Lightning: `Trainer(callbacks=[SnapshotCallback()])`."""

from __future__ import annotations

import os
from typing import Any

import lightning
import torch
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
        self._progress: _Progress | None = None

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
        assert self._snapshots and self._progress
        if self._snapshots.has_restored:
            self._progress.skip_batches_that_are_done()
            self._snapshots.restore_generators()
        loggers = trainer._logger_connector

        # Nor does one come after all `on_train_batch_end` hooks, which may average the weights.
        def end_batch() -> None:
            type(loggers).on_batch_end(loggers)
            if trainer.training and not trainer.fit_loop._should_accumulate():
                self._after_step(trainer)

        loggers.on_batch_end = end_batch

    def on_train_epoch_start(self, *_: Any) -> None:
        assert self._progress
        self._progress.shuffled_with = torch.get_rng_state()

    def on_train_end(self, trainer: Any, *_: Any) -> None:
        vars(trainer._logger_connector).pop("on_batch_end", None)
        if self._snapshots:
            self._snapshots.close()

    def on_exception(self, trainer: Any, *_: Any) -> None:
        self.on_train_end(trainer)

    def _begin(self, trainer: Any, module: Any) -> None:
        self._progress, path = _Progress(trainer), self._ckpt_path
        optimizers = {f"optimizer{i}": each for i, each in enumerate(trainer.optimizers)}
        objects = {"model": module, **optimizers, "trainer": self._progress}
        save = None if path is None else lambda step: trainer.save_checkpoint(path)
        self._snapshots = TrainerSnapshots(objects, trainer.global_step, save)

    def _after_step(self, trainer: Any) -> None:
        assert self._snapshots
        self._snapshots.step_ended(trainer.global_step)
        # Resuming there would leave out what Lightning does at the end of an epoch.
        if not trainer.fit_loop.epoch_loop._num_ready_batches_reached():
            self._snapshots.between_steps()


class _Progress:
    """A checkpoint of Lightning's, as its hooks expect it, but with nothing gathered or copied."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._saved_on = trainer, trainer.world_size
        #: torch's generator at the epoch's start. A sampler with no seed of its own draws from it.
        self.shuffled_with = torch.get_rng_state()

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        state = {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "pytorch-lightning_version": lightning.__version__,
            "state_dict": trainer.lightning_module.state_dict(),
            "loops": {"fit_loop": trainer.fit_loop.state_dict()},
            "callbacks": call._call_callbacks_state_dict(trainer),
            "optimizer_states": [each.state_dict() for each in trainer.optimizers],
            "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
            "kubecollective": (trainer.world_size, self.shuffled_with),
        }
        for each in filter(None, (trainer.precision_plugin, trainer.datamodule)):
            if own := each.state_dict():
                state[type(each).__qualname__] = own
        call._call_callbacks_on_save_checkpoint(trainer, state)
        trainer.lightning_module.on_save_checkpoint(state)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        self._saved_on, self.shuffled_with = state["kubecollective"]
        connector._loaded_checkpoint = state
        trainer.lightning_module.on_load_checkpoint(state)
        connector.restore_datamodule()
        connector.restore_callbacks()
        connector.restore_precision_plugin_state()
        connector.restore_loops()
        connector.restore_lr_schedulers()

    def skip_batches_that_are_done(self) -> None:
        """Lightning would begin the epoch's data again, unless its loaders have a state."""
        trainer, fit_loop = self._trainer, self._trainer.fit_loop
        loaders, fetcher = fit_loop._combined_loader.flattened, fit_loop._data_fetcher
        if any(isinstance(loader, _Stateful) for loader in loaders):
            return
        batches = fit_loop.epoch_loop.batch_progress.current
        if self._saved_on != trainer.world_size:
            done = batches.ready * self._saved_on // trainer.world_size
            done = min(done, trainer.num_training_batches - 1)
            done -= done % trainer.accumulate_grad_batches
            batches.ready = batches.started = batches.processed = done
            batches.completed = done - 1
        torch.set_rng_state(self.shuffled_with)
        if epoch := fit_loop.epoch_progress.current.processed:  # The first one's iterator is made.
            for loader in loaders:
                _set_sampler_epoch(loader, epoch)
            iter(fetcher)
        for _ in range(batches.ready):
            next(fetcher)
        fetcher.fetched -= batches.ready  # Lightning adds them.
