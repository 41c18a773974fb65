"""Times DDP steps in every other second, so that two copies can take turns in the same pods."""

import sys
import time

import torch
import torch.distributed as dist

TURNS = 25
STEPS = 10

if not dist.is_initialized():
    dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(
    torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(3)))
)
optimizer, inputs = torch.optim.SGD(model.parameters(), lr=0.0), torch.randn(128, 1024)
for _ in range(TURNS):
    start = torch.tensor([(time.time() // 2 + 1) * 2 + int(sys.argv[1])], dtype=torch.float64)
    start -= 2 * (start - time.time() > 2)
    dist.broadcast(start, src=0)
    time.sleep(max(0.0, start.item() - time.time()))
    for _ in range(STEPS):
        before = time.perf_counter()
        optimizer.zero_grad()
        model(inputs).sum().backward()
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step at {time.perf_counter() - before:.6f}")
