"""Makes one all-reduce at each start. Arguments: KILLS and PAUSE.

In each of the first KILLS starts, rank 1 then kills itself after PAUSE seconds.
"""

import os
import sys
import time

import torch
import torch.distributed as dist

kills, pause = int(sys.argv[1]), float(sys.argv[2])
restart = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
backend = os.environ.get("BENCH_BACKEND", "gloo")
device = torch.device("cpu")
if backend == "nccl" and torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
store, rank, size = next(dist.rendezvous("env://"))
# Without a new prefix, most of torchrun's restarts hang on the keys of the run before.
dist.init_process_group(
    backend,
    store=dist.PrefixStore(str(restart), store),
    rank=rank,
    world_size=size,
    device_id=device if device.type == "cuda" else None,
)
total = torch.ones(1, device=device)
dist.all_reduce(total)
assert total.item() == size
if rank == 1:
    print(f"reduced at {time.time()}", flush=True)
if rank == 1 and restart < kills:
    time.sleep(pause)
    print(f"killed at {time.time()}", flush=True)
    os.kill(os.getpid(), 9)
dist.barrier()
dist.destroy_process_group()
