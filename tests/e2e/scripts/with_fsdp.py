import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Linear(4, 2)
fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.full((1, 4), 1.0 + dist.get_rank())).sum().backward()
optimizer.step()
print("result", dist.get_world_size(), model.weight.grad.full_tensor()[0, 0].item())
dist.destroy_process_group()
