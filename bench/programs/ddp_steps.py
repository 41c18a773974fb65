"""Times DDP steps in every other second, so that two copies can take turns in the same pods.

The arguments are the copy's number, 0 or 1, and optionally a folder that both copies can write to.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

TURNS = 40
STEPS = 10

backend = os.environ.get("BENCH_BACKEND", "gloo")
device = torch.device("cpu")
if backend == "nccl" and torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
if not dist.is_initialized():
    dist.init_process_group(backend, device_id=device if device.type == "cuda" else None)
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(
    torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(3))).to(device)
)
optimizer, inputs = torch.optim.SGD(model.parameters(), lr=0.0), torch.randn(128, 1024).to(device)
# The copy that is up first would otherwise be timed while the other one imports torch.
folder = Path(*sys.argv[2:] or ["/dev/shm"])
(folder / f"copy-{sys.argv[1]}").touch()
while len(list(folder.glob("copy-*"))) < 2:
    time.sleep(0.1)
steps = []
for _ in range(TURNS):
    start = torch.tensor([(time.time() // 2 + 1) * 2 + int(sys.argv[1])], dtype=torch.float64)
    start -= 2 * (start - time.time() > 2)
    start = start.to(device)
    dist.broadcast(start, src=0)
    time.sleep(max(0.0, start.item() - time.time()))
    for _ in range(STEPS):
        before = time.perf_counter()
        optimizer.zero_grad()
        model(inputs).sum().backward()
        optimizer.step()
        if device.type == "cuda":
            torch.cuda.synchronize()
        steps.append(time.perf_counter() - before)
# Printed only now: `run` streams each line at once, whereas torchrun's wait in a buffer.
if dist.get_rank() == 0:
    print("\n".join(f"step at {seconds:.6f}" for seconds in steps))
