"""FSDP that goes on from a snapshot after a failure, at any world size.

Its arguments are the number of epochs, and optionally a folder for checkpoints that all pods share.
"""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import kubecollective as kc

epochs, folder = int(sys.argv[1]), sys.argv[2] if sys.argv[2:] else None

on_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)

torch.manual_seed(0)
samples = torch.randn(2400, 16)
model = torch.nn.Sequential(torch.nn.Linear(16, 48), torch.nn.Tanh(), torch.nn.Linear(48, 12))
fully_shard(model.to(device), mesh=init_device_mesh(device.type, (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

state = kc.State(model=model, optimizer=optimizer, checkpoints=folder)
for batch in state.batches(samples, global_batch=48, epochs=epochs):
    inputs = batch.to(device)
    loss = (model(inputs) - inputs[:, :12].sin()).square().mean()
    optimizer.zero_grad()
    (loss * state.loss_scale).backward()
    optimizer.step()
    time.sleep(0.1)  # Stands for a real model's work.
    if dist.get_rank() == 0:
        print(f"step {state.step + 1} loss {loss.item():.6f}")

if folder:
    state.save()
dist.destroy_process_group()
