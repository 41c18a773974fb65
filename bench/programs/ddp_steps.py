"""Times DDP steps in every other second, so that two copies can take turns in the same pods."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

TURNS = 40
STEPS = 10

if not dist.is_initialized():
    dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(
    torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(3)))
)
optimizer, inputs = torch.optim.SGD(model.parameters(), lr=0.0), torch.randn(128, 1024)
# The copy that is up first would otherwise be timed while the other one imports torch.
Path(f"/dev/shm/copy-{sys.argv[1]}").touch()
while len(list(Path("/dev/shm").glob("copy-*"))) < 2:
    time.sleep(0.1)
steps = []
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
        steps.append(time.perf_counter() - before)
# Printed only now: `run` streams each line at once, whereas torchrun's wait in a buffer.
if dist.get_rank() == 0:
    print("\n".join(f"step at {seconds:.6f}" for seconds in steps))
