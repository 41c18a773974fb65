"""Snapshots for the Hugging Face Trainer: `trainer.add_callback(SnapshotCallback(trainer))`."""

from __future__ import annotations

import functools
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from kubecollective_worker.rank.state.trainers import TrainerSnapshots, is_elastic

#: The fields of the Trainer's state that depend on the rank or the world size.
_OF_PROCESS = ("is_local_process_zero", "is_world_process_zero", "num_train_epochs")


class SnapshotCallback(TrainerCallback):
    """It restores a snapshot unless the checkpoint that `train` has resumed from is newer."""

    def __init__(self, trainer: Any) -> None:
        if not hasattr(trainer, "_run_epoch"):
            raise TypeError("SnapshotCallback takes the Trainer, of transformers 5.3 or later")
        if trainer.is_deepspeed_enabled:
            raise ValueError("SnapshotCallback cannot save DeepSpeed's state. Use DDP or FSDP2")
        self._trainer = trainer
        self._snapshots: TrainerSnapshots | None = None

    @property
    def snapshot_step(self) -> int | None:
        """The step of the latest snapshot that is known to be whole."""
        return self._snapshots.snapshot_step if self._snapshots else None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = self._trainer
        self._close()
        if args.max_steps <= 0 and is_elastic():
            raise ValueError(
                "in a role with minReplicas, set max_steps: the steps of num_train_epochs, and so "
                "the learning rate's schedule, would change with the world size"
            )
        objects = {
            "model": trainer.model,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
            "trainer": _Progress(trainer),
        }
        save = None if args.save_strategy == "no" else self._save_checkpoint
        self._snapshots = TrainerSnapshots(objects, state.global_step, save)
        if self._snapshots.has_restored:
            trainer._globalstep_last_logged = trainer._initial_global_step = state.global_step
            trainer._run_epoch = functools.partial(self._run_epoch_from, state.global_step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """The step before has been logged, evaluated and saved by now."""
        assert self._snapshots
        self._snapshots.restore_generators()
        self._snapshots.between_steps()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self._snapshots
        self._snapshots.step_ended(state.global_step)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._close()

    def _close(self) -> None:
        vars(self._trainer).pop("_run_epoch", None)
        if self._snapshots:
            self._snapshots.close()

    def _save_checkpoint(self, step: int) -> None:
        self._trainer._save_checkpoint(self._trainer.model_wrapped, self._trainer._trial)

    def _run_epoch_from(self, step: int, **given: Any) -> None:
        """Have the Trainer skip the data of the steps that are done, as for a checkpoint."""
        trainer = self._trainer
        epochs, steps = divmod(step, given["num_update_steps_per_epoch"])
        if given["epoch"] < epochs:
            return
        given |= {
            "epochs_trained": epochs,
            "steps_trained_in_current_epoch": steps * trainer.args.gradient_accumulation_steps,
            # It only looks for the random generators there, and says in its log that it found none.
            "resume_from_checkpoint": "/dev/null/snapshot",
        }
        type(trainer)._run_epoch(trainer, **given)


class _Progress:
    """The Trainer's own state, and that of callbacks such as early stopping."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        fields = {k: v for k, v in vars(self._trainer.state).items() if k not in _OF_PROCESS}
        return {"fields": fields, "callbacks": [c.state()["attributes"] for c in self._callbacks()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self._trainer.state).update(state["fields"])
        for callback, attributes in zip(self._callbacks(), state["callbacks"], strict=True):
            vars(callback).update(attributes)

    def _callbacks(self) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return [callback for callback in callbacks if isinstance(callback, ExportableState)]
