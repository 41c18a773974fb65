"""Trains with DDP and with FSDP on NCCL. Its arguments name how its first starts fail."""

import datetime
import os
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def hang():
    time.sleep(600)


def train(name, wrap):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))
    model = wrap(layers.to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    torch.manual_seed(1 + dist.get_rank())
    inputs = torch.randn(64, 16).to(device)
    for step in range(5):
        loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        sys.stdout.write(f"{name} rank {dist.get_rank()} step {step} loss {loss.item()!r}\n")


index = int(os.environ["LOCAL_RANK"])
if torch.cuda.is_available():
    device = torch.device("cuda", index % torch.cuda.device_count())  # Ranks may share one.
    torch.cuda.set_device(device)
else:
    device = torch.device("cpu", index)
dist.init_process_group("nccl", device_id=device)

fault = dict(enumerate(sys.argv[1:])).get(int(os.environ["TORCHELASTIC_RESTART_COUNT"]))
group = dist.new_group(timeout=datetime.timedelta(seconds=5)) if fault == "timeout" else None
dist.barrier(group)
if fault == "kill" and dist.get_rank() == 1:
    os.kill(os.getpid(), 9)
if fault == "timeout" and dist.get_rank() == 0:
    hang()
dist.barrier(group)

train("ddp", DistributedDataParallel)
mesh = init_device_mesh(device.type, (dist.get_world_size(),))
train("fsdp", lambda layers: fully_shard(layers, mesh=mesh))
dist.destroy_process_group()
