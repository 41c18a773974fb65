"""Times DDP steps in every other turn, so that two copies can share the same cores.

It prints the mean step of each turn, so that a rare pause counts. The arguments are the copy's
number, 0 or 1, and optionally a folder that both copies can write to.
"""

import ctypes
import gc
import os
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

TURNS = int(os.environ.get("BENCH_TURNS", "100"))
#: A machine's speed drifts from second to second, so short turns compare best.
TURN_SECONDS = float(os.environ.get("BENCH_TURN_SECONDS", "0.75"))
WIDTH = int(os.environ.get("BENCH_WIDTH", "1024"))

backend = os.environ.get("BENCH_BACKEND", "gloo")
device = torch.device("cpu")
if backend == "nccl" and torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
if not dist.is_initialized():
    dist.init_process_group(backend, device_id=device if device.type == "cuda" else None)


def turn(count: int) -> tuple[float, float]:
    """Return the mean of so many steps, and the seconds that it took to prepare them.

    Where a model lies in memory changes its speed by about 1%. So each turn has a new one.
    """
    began = time.perf_counter()
    layers = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, device=device) for _ in range(3)))
    model = torch.nn.parallel.DistributedDataParallel(layers, init_sync=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    inputs, ends = torch.randn(128, WIDTH, device=device), []
    for steps in (3, count):  # The first steps build DDP's buckets.
        for _ in range(steps):
            optimizer.zero_grad()
            model(inputs).sum().backward()
            optimizer.step()
        if device.type == "cuda":
            torch.cuda.synchronize()
        ends.append(time.perf_counter())
    return (ends[1] - ends[0]) / count, ends[0] - began


turn(1)  # This loads the kernels, and the rest of torch.
for _ in range(2000):  # Reading the flight recorder costs most once it is full.
    dist.all_reduce(torch.zeros(1, device=device))
gc.freeze()
# The copy that is up first would otherwise be timed while the other one imports torch.
folder = Path(*sys.argv[2:] or ["/dev/shm"])
(folder / f"copy-{sys.argv[1]}").touch()
while len(list(folder.glob("copy-*"))) < 2:
    time.sleep(0.1)
turns = [turn(5)]
for _ in range(TURNS + 2):
    step, preparing = map(statistics.median, zip(*turns[-5:], strict=True))
    count = max(1, int((0.85 * TURN_SECONDS - preparing) / step))
    start = time.time()
    start += (TURN_SECONDS * int(sys.argv[1]) - start) % (2 * TURN_SECONDS)
    plan = torch.tensor([start, count], dtype=torch.float64, device=device)
    dist.broadcast(plan, src=0)
    start, count = plan[0].item(), int(plan[1].item())
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    time.sleep(max(0.0, start - time.time()))
    turns.append(turn(count))
# Printed only now: `run` streams each line at once, whereas torchrun's wait in a buffer. The first
# and last turns may have met the other copy's start or exit.
if dist.get_rank() == 0:
    print("\n".join(f"step at {seconds:.7f}" for seconds, _ in turns[2:-1]))
