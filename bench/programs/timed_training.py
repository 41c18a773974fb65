"""DDP steps that keep their own record, in the folder that is given.

`slow` in that folder names a rank, which then takes a fifth of a step longer. `kill` has rank 1
kill itself 15 steps after a checkpoint, and `finish` ends the job.
"""

import os
import signal
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

BATCHES = 2
CHECKPOINT_STEPS = 50
EVALUATION_SECONDS = 1.0

folder = Path(sys.argv[1])
dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(
    torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(3)))
)
optimizer, inputs = torch.optim.AdamW(model.parameters(), lr=0.0), torch.randn(512, 512)
step = 0
if (folder / "checkpoint").exists():
    step, state = torch.load(folder / "checkpoint")
    optimizer.load_state_dict(state)
healthy_steps = [0.0]
orders = torch.zeros(3)


def load_batch() -> torch.Tensor:
    if orders[0] == rank + 1:
        time.sleep(statistics.median(healthy_steps[-100:]) / 5 / BATCHES)
    return inputs


with (folder / "steps").open("a", buffering=1) as record:
    while not orders[2]:
        began = time.time()
        optimizer.zero_grad()
        for _ in range(BATCHES):
            model(load_batch()).sum().backward()
        optimizer.step()
        step += 1
        if not orders[0]:
            healthy_steps.append(time.time() - began)
        if rank == 0:
            slow = [int(file.suffix[1:]) + 1 for file in folder.glob("slow.*")]
            told = [(folder / name).exists() for name in ("kill", "finish")]
            orders = torch.tensor([sum(slow), *told], dtype=torch.float32)
        dist.broadcast(orders, src=0)
        if rank == 0:
            record.write(f"{step} {began} {time.time()}\n")
        if step % CHECKPOINT_STEPS == 0 and rank == 0:
            torch.save((step, optimizer.state_dict()), folder / "new")
            (folder / "new").replace(folder / "checkpoint")
        if step % (4 * CHECKPOINT_STEPS) == 0:
            time.sleep(EVALUATION_SECONDS)
        if orders[1] and step % CHECKPOINT_STEPS == 15 and rank == 1:
            (folder / "kill").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
dist.destroy_process_group()
