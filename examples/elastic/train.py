"""FSDP that resumes from a distributed checkpoint at any world size. It is plain torch.

Its arguments are a folder that all pods share, and the number of steps.
"""

import os
import shutil
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

GLOBAL_BATCH, SAVE_EVERY = 48, 20
folder, steps = Path(sys.argv[1]), int(sys.argv[2])

on_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
rank, world_size = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 48), torch.nn.Tanh(), torch.nn.Linear(48, 12))
fully_shard(model.to(device), mesh=init_device_mesh(device.type, (world_size,)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)


def state() -> dict:
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def checkpoints() -> list[Path]:
    """Oldest first. torch writes `.metadata` last, so one that was cut short has none."""
    return sorted(file.parent for file in folder.glob("step-*/.metadata"))


def save(step: int) -> None:
    dcp.save(state(), checkpoint_id=folder / f"step-{step:08}")
    if rank == 0:
        for old in checkpoints()[:-2]:
            shutil.rmtree(old)


step = 0
if found := checkpoints():
    dcp.load(loaded := state(), checkpoint_id=found[-1])
    set_state_dict(
        model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    step = int(found[-1].name.removeprefix("step-"))
if rank == 0:
    print(f"starting after step {step} on {world_size} ranks")

# A planned stop, as for growing back, begins with SIGTERM.
told_to_stop: list[bool] = []
signal.signal(signal.SIGTERM, lambda *_: told_to_stop.append(True))

while (step := step + 1) <= steps:
    # A step has the same samples at any world size.
    batch = torch.randn(GLOBAL_BATCH, 16, generator=torch.Generator().manual_seed(step))
    inputs = batch[rank::world_size].to(device)
    squares = (model(inputs) - inputs[:, :12].sin()).square().mean(dim=1)
    loss = squares.sum() / GLOBAL_BATCH
    optimizer.zero_grad()
    (loss * world_size).backward()  # FSDP averages the ranks' gradients.
    optimizer.step()
    time.sleep(0.1)  # Stands for a real model's work.

    totals = torch.tensor([loss.item(), len(told_to_stop)], device=device)
    dist.all_reduce(totals)  # So all ranks stop after the same step.
    total_loss, stopping = totals.tolist()
    if rank == 0:
        print(f"step {step} loss {total_loss:.6f}")
    if stopping or step % SAVE_EVERY == 0:
        save(step)
    if stopping:
        break

dist.destroy_process_group()
