"""Times DDP steps in every other four seconds, so that two copies can take turns in the same pods.

It prints the mean step of each turn, so that a rare pause counts. The arguments are the copy's
number, 0 or 1, and optionally a folder that both copies can write to.
"""

import os
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

TURNS = int(os.environ.get("BENCH_TURNS", "25"))
#: Long turns waste little time in pauses, in which a rank would not pay for its periodic work.
TURN_SECONDS = 4
#: A turn's steps take about this long.
BUSY_SECONDS = 3.5
WIDTH = int(os.environ.get("BENCH_WIDTH", "1024"))

backend = os.environ.get("BENCH_BACKEND", "gloo")
device = torch.device("cpu")
if backend == "nccl" and torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
if not dist.is_initialized():
    dist.init_process_group(backend, device_id=device if device.type == "cuda" else None)
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(
    torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(3))).to(device)
)
optimizer, inputs = torch.optim.SGD(model.parameters(), lr=0.0), torch.randn(128, WIDTH).to(device)
# The copy that is up first would otherwise be timed while the other one imports torch.
folder = Path(*sys.argv[2:] or ["/dev/shm"])
(folder / f"copy-{sys.argv[1]}").touch()
while len(list(folder.glob("copy-*"))) < 2:
    time.sleep(0.1)
for _ in range(2000):  # Reading the flight recorder costs most once it is full.
    dist.all_reduce(torch.zeros(1, device=device))


def mean_step(count: int) -> float:
    before = time.perf_counter()
    for _ in range(count):
        optimizer.zero_grad()
        model(inputs).sum().backward()
        optimizer.step()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - before) / count


mean_step(5)  # The first steps load kernels and build DDP's buckets.
means = [mean_step(20)]
for _ in range(TURNS + 2):
    count = max(1, int(BUSY_SECONDS / statistics.median(means[-5:])))
    start = time.time()
    start += (TURN_SECONDS * int(sys.argv[1]) - start) % (2 * TURN_SECONDS)
    plan = torch.tensor([start, count], dtype=torch.float64, device=device)
    dist.broadcast(plan, src=0)
    start, count = plan[0].item(), int(plan[1].item())
    time.sleep(max(0.0, start - time.time()))
    means.append(mean_step(count))
# Printed only now: `run` streams each line at once, whereas torchrun's wait in a buffer. The first
# and last turns may have met the other copy's start or exit.
if dist.get_rank() == 0:
    print("\n".join(f"step at {seconds:.7f}" for seconds in means[2:-1]))
