"""DDP, fed by Ray Data. The CPU pods prepare the rows, and each rank streams its share of them."""

import os

import torch
import torch.distributed as dist
from preprocessing import FEATURES, featurize
from torch.nn.parallel import DistributedDataParallel

try:
    import ray.data
except ImportError as error:
    raise SystemExit(f"{error}. Set spec.image to one with ray[data]: see docs/data.md") from None

ROWS, EPOCHS = 4096, 2

on_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
rank, world_size = dist.get_rank(), dist.get_world_size()
# This joins the group's own Ray cluster. Under `run`, add runtime_env={"working_dir": "."}.
ray.init()

# Rank 0 makes one pipeline for all. With equal shares, all ranks take the same number of steps.
shards = [None] * world_size
if rank == 0:
    dataset = ray.data.range(ROWS, override_num_blocks=16).map_batches(featurize)
    shards = dataset.streaming_split(world_size, equal=True)
dist.broadcast_object_list(shards)

model = DistributedDataParallel(torch.nn.Linear(FEATURES, 1).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for epoch in range(EPOCHS):
    rows = 0
    for batch in shards[rank].iter_torch_batches(batch_size=128, device=device):
        loss = torch.nn.functional.mse_loss(model(batch["inputs"]), batch["targets"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        rows += len(batch["id"])
    print(f"epoch {epoch}: {rows} rows, loss {loss.item():.4f}")

dist.barrier()  # The pipeline ends with rank 0, so that must wait for the others.
dist.destroy_process_group()
