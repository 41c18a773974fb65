"""Trains with `kc.State`, and logs each step's weights. `snapshot_runs.py` reads that log.

Its arguments are the log, the kind of training, the seconds that each step sleeps, and optionally a
folder for checkpoints. STEPS ends it.
"""

import atexit
import json
import os
import random
import sys
import time
import zlib

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import kubecollective as kc
from kubecollective_worker import backends

torch.set_num_threads(1)  # Other numbers of threads round differently.
atexit.register(backends.named("gloo").before_exit)  # for the runs under torchrun


def dataset():
    inputs = torch.randn(101, 8, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.TensorDataset(inputs, inputs[:, :2].sin())


def build(kind, device="cpu"):
    """With "random" in `kind`, each rank has random numbers and statistics of its own."""
    torch.manual_seed(0)
    width = 520 if "wide" in kind else 7  # So wide a layer is copied beside the next step.
    own = [nn.BatchNorm1d(width), nn.Dropout(0.1)] * ("random" in kind)
    layers = [nn.Linear(8, width), *own, nn.Tanh(), nn.Linear(width, width), nn.Linear(width, 2)]
    model = nn.Sequential(*layers).to(device)
    if "fsdp" in kind:
        fully_shard(
            model, mesh=init_device_mesh(torch.device(device).type, (dist.get_world_size(),))
        )
    else:
        # Otherwise DDP adds up in another order in its first step, which more than two ranks show.
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters="fixed" in kind)
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(kind, steps, after_step=lambda *_: None, device="cpu", **options):
    """Returns the steps that it made, and the final weights."""
    objects, made = build(kind, device), []
    model, optimizer, scheduler = objects.values()
    state = kc.State(**objects, **options)
    batches = state.batches(dataset(), 12, epochs=None, drop_last="random" in kind)
    for step, (inputs, targets) in zip(state.steps(steps), batches, strict=False):
        noise = 0.01 * (random.random() + np.random.rand()) * ("random" in kind)
        loss = (model(inputs.to(device) + noise) - targets.to(device)).square().mean()
        optimizer.zero_grad()
        (loss * state.loss_scale).backward()
        optimizer.step()
        scheduler.step()
        made.append(step)
        after_step(state, model)
    return made, weights(model)


def weights(model):
    whole = (p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters())
    return torch.cat([each.detach().flatten() for each in whole]).cpu()


def log_step(log, step, snapshot_step, model):
    values = weights(model)
    line = [int(os.environ.get("KUBECOLLECTIVE_EPOCH", 0)), dist.get_rank(), dist.get_world_size()]
    line += [os.getpid(), step, snapshot_step, zlib.crc32(values.numpy()), values[-16:].tolist()]
    with open(log, "a") as file:
        file.write(json.dumps(line) + "\n")


def main(log, kind, pause, checkpoints=None):
    def after_step(state, model):
        log_step(log, state.step + 1, state.snapshot_step, model)
        time.sleep(float(pause))

    backend, device = os.environ.get("KUBECOLLECTIVE_BACKEND", "gloo"), "cpu"
    if backend == "nccl":
        from kubecollective_worker.backends import cuda

        device = cuda.bind(int(os.environ["LOCAL_RANK"]) % cuda.count())
    dist.init_process_group(backend)
    train(kind, int(os.environ.get("STEPS", 10**6)), after_step, device, checkpoints=checkpoints)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
