"""As `snapshot_job.py`, with the Hugging Face Trainer or Lightning, and one line for snapshots."""

import os
import sys
import time
from pathlib import Path

import torch
from snapshot_job import dataset, log_step
from torch import nn

log, kind, pause, *checkpoints = sys.argv[1:]
steps = int(os.environ.get("STEPS", 10**6))
torch.manual_seed(0)
layers = nn.Sequential(nn.Linear(8, 7), nn.Dropout(0.1), nn.Tanh(), nn.Linear(7, 2))


def after_step(step, callback, model=layers):
    log_step(log, step, callback.snapshot_step, model)
    time.sleep(float(pause))


def with_transformers():
    from transformers import Trainer, TrainerCallback, TrainingArguments
    from transformers.trainer_utils import get_last_checkpoint

    from kubecollective.callbacks.transformers import SnapshotCallback

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = layers

        def forward(self, inputs, labels):
            return {"loss": (self.layers(inputs) - labels).square().mean()}

    class Log(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            after_step(state.global_step, snapshots)
            control.should_training_stop = state.global_step >= steps

    folder = Path(log).with_name(f"{Path(log).name}-output")
    arguments = TrainingArguments(
        folder,
        max_steps=10**6,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        warmup_steps=100,
        learning_rate=1e-2,
        use_cpu=True,
        ddp_backend="gloo",
        save_steps=10**6,
        disable_tqdm=True,
    )
    data = [{"inputs": inputs, "labels": labels} for inputs, labels in dataset()]
    trainer = Trainer(Model(), arguments, train_dataset=data, callbacks=[Log()])
    trainer.add_callback(snapshots := SnapshotCallback(trainer))
    trainer.train(get_last_checkpoint(folder) if folder.exists() else None)


def with_lightning():
    import lightning
    from lightning.pytorch.callbacks import WeightAveraging

    from kubecollective.callbacks.lightning import SnapshotCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = layers

        def training_step(self, batch):
            return (self.layers(batch[0]) - batch[1]).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    class Log(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            if not trainer.fit_loop._should_accumulate():
                both = nn.ModuleList([layers, averaging._average_model])
                after_step(trainer.global_step, snapshots, both)

    path = Path(f"{log}.ckpt")
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        max_steps=steps,
        accumulate_grad_batches=2,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        callbacks=[snapshots := SnapshotCallback(path), averaging := WeightAveraging(), Log()],
    )
    loader = torch.utils.data.DataLoader(dataset(), batch_size=2, shuffle=True)
    trainer.fit(Module(), loader, ckpt_path=path if path.exists() else None)


{"transformers": with_transformers, "lightning": with_lightning}[kind]()
