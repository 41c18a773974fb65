"""A job of two ranks. In each attempt, rank 1 makes the fault that the next argument names."""

import os
import sys
import time

FAULT = sys.argv[1 + int(os.environ["TORCHELASTIC_RESTART_COUNT"])]
GUILTY = os.environ["RANK"] == "1"


def stuck():
    time.sleep(600)


if GUILTY and FAULT == "never-imports-torch":
    stuck()

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

dist.init_process_group(os.environ["KUBECOLLECTIVE_BACKEND"])
model = torch.nn.Linear(1, 1)
if FAULT == "is-slow-to-exit":  # Its errors come from C++, past torch's Python functions.
    model = torch.nn.parallel.DistributedDataParallel(model)
    for _ in range(2):
        model(torch.ones(1)).backward()
dist.barrier()

if FAULT == "skips-new-group":
    stuck() if GUILTY else dist.new_group()
if GUILTY and FAULT == "raises":
    raise ConnectionResetError(104, "Connection reset by peer")
if GUILTY and FAULT == "is-slow-to-exit":
    dist.destroy_process_group()
    time.sleep(8)
    sys.exit(7)
if GUILTY:
    print("Cannot read shard 7: [Errno 104] Connection reset by peer")
    os._exit(42)

try:
    model(torch.ones(1)).backward()
    dist.barrier()
except RuntimeError:
    sys.exit("training stopped") if FAULT == "is-slow-to-exit" else os._exit(1)
