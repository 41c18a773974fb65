"""What only a real GPU can show of step counting. Each test's script runs as a job of one rank."""

import pytest

import kubecollective as kc

pytestmark = pytest.mark.gpu

MODEL = """
import torch
model, inputs = torch.nn.Linear(8, 8).cuda(), torch.ones(8, device="cuda")

def step():
    model(inputs).sum().backward()
    optimizer.step()
"""

#: The steps are queued behind a kernel of some seconds, and take longer than between two measures.
BEHIND_A_LONG_KERNEL = """
import time
torch.distributed.init_process_group("nccl", device_id=torch.device("cuda", 0))
torch.distributed.all_reduce(inputs)
model(inputs).sum().backward()
model(inputs).sum().backward()
# As after a checkpoint: the count of steps is on the GPU. `step` would count, so torch's is called.
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
torch.optim.AdamW.step.__wrapped__(optimizer)
for state in optimizer.state.values():
    state["step"].fill_(100)
torch.cuda.synchronize()

torch.cuda._sleep(16 * 10**9)
(ended := torch.cuda.Event()).record()
for _ in range(10):
    step()
    torch.distributed.all_reduce(inputs)
    time.sleep(0.5)
    PLANTED
assert not ended.query(), "something waited for the GPU"
torch.cuda.synchronize()
step()
torch.distributed.destroy_process_group()
"""

IN_A_GRAPH = """
import kubecollective as kc
optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
with torch.cuda.stream(torch.cuda.Stream()):
    step()
torch.cuda.synchronize()
optimizer.zero_grad()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    step()
for number in range(2, 8):
    graph.replay()
    kc.step(number)
assert optimizer.state[model.bias]["step"].item() == 7
"""


def finished(script):
    role = {"gpu": {"count": 1}, "command": ["python", "-c", MODEL + script]}
    with kc.local({"workers": [role], "recovery": {"maxRestarts": 0}}, timeout=240) as group:
        return group.wait("Succeeded", timeout=120)


def test_counting_never_waits_for_the_gpu_and_finds_the_optimizers_own_count(rehearsal):
    assert finished(BEHIND_A_LONG_KERNEL.replace("PLANTED", "pass")).progress.step == 111


def test_a_planted_wait_for_the_gpu_is_seen(rehearsal):
    with pytest.raises(kc.Error, match="something waited for the GPU"):
        finished(BEHIND_A_LONG_KERNEL.replace("PLANTED", "inputs.sum().item()"))


def test_a_step_can_be_captured_in_a_cuda_graph(rehearsal):
    assert finished(IN_A_GRAPH).progress.step == 7
