import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
layer = torch.nn.Linear(4, 2)
model, optimizer = accelerator.prepare(layer, torch.optim.SGD(layer.parameters(), lr=0.1))
accelerator.backward(model(torch.full((1, 4), 1.0 + accelerator.process_index)).sum())
optimizer.step()
print("result", accelerator.num_processes, layer.weight.grad[0, 0].item())
accelerator.end_training()
