"""Makes DDP steps until a file says otherwise: `kill` kills rank 1, and `finish` ends the job.

Its argument is the backend.
"""

import os
import sys
import time
from pathlib import Path

PRELOADED = "torch" in sys.modules

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

device = torch.device("cpu")
if sys.argv[1] == "nccl" and torch.cuda.is_available():
    assert not torch.cuda.is_initialized()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
dist.init_process_group(sys.argv[1])
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).to(device))
optimizer, finished = torch.optim.SGD(model.parameters(), lr=0.1), torch.zeros(1, device=device)
restart, steps = os.environ["TORCHELASTIC_RESTART_COUNT"], 0
while not finished:
    model(torch.ones(2, device=device)).backward()
    optimizer.step()
    if (steps := steps + 1) == 1:
        print(f"restart {restart} in process {os.getpid()}, preloaded: {PRELOADED}")
    if dist.get_rank() == 1 and Path("kill").exists():
        Path("kill").unlink()
        os.kill(os.getpid(), 9)
    dist.all_reduce(finished.fill_(Path("finish").exists()))
    time.sleep(0.1)
dist.destroy_process_group()
