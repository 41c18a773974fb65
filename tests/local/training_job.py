"""An ordinary DDP job with checkpoints. Files in the folder that it is given make it misbehave."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

folder = Path(sys.argv[1])
backend, device = os.environ["KUBECOLLECTIVE_BACKEND"], torch.device("cpu")
if backend == "nccl" and torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
elif backend == "nccl":
    device = torch.device("cpu", int(os.environ["LOCAL_RANK"]))
dist.init_process_group(backend, device_id=device if backend == "nccl" else None)
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to(device))
optimizer = torch.optim.AdamW(model.parameters(), fused=device.type == "cuda")
step = 0
if (folder / "checkpoint").exists():
    step, state = torch.load(folder / "checkpoint")
    optimizer.load_state_dict(state)
print("resumes at", step)
print("a warning", file=sys.stderr)


def load_batch():
    time.sleep(0.02)
    if (folder / f"slow-{rank}").exists():
        time.sleep(0.1)  # the slow line
    if (folder / f"slow-gpu-{rank}").exists():
        torch.cuda._sleep(10**8)
    return torch.ones(8, device=device)


def told_to(what):
    """All ranks agree, so that they act at the same step."""
    found = torch.tensor([(folder / what).exists()], dtype=torch.float32, device=device)
    dist.all_reduce(found)
    return bool(found.item())


while not told_to("finish"):
    for _ in range(2):
        model(load_batch()).sum().backward()
    optimizer.step()
    step += 1
    if rank == 0 and step % 20 == 0:
        torch.save((step, optimizer.state_dict()), folder / "new")
        (folder / "new").replace(folder / "checkpoint")
    if step % 20 == 15 and told_to("stall"):
        (folder / f"stalled-{rank}").write_text(f"{step} {time.time()}")
        time.sleep(600)  # the stalled line
print("finished at", step)
dist.destroy_process_group()
