"""Tensors and arrays on a real GPU, on each backend."""

import pytest

import kubecollective as kc
from tests.local_groups import start_on_nccl

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", params=["ray", "gloo", "nccl"])
def group(request, rehearsal):
    spec = {"backend": request.param, "workers": [{"replicas": 2, "gpu": {"count": 1}}]}
    with start_on_nccl(spec, rehearsal, host_per_rank=True) as group:
        yield group


def test_a_collective_follows_the_kernels_before_it_on_any_stream(group):
    def add(ctx):
        import torch

        with torch.cuda.stream(torch.cuda.Stream()):
            total = torch.zeros(1 << 20, device=ctx.device)
            torch.cuda._sleep(10**8)
            total += ctx.rank + 1
            torch.distributed.all_reduce(total)
            return (total * 2).unique().tolist()

    assert group.run(add, timeout=60) == [[6.0]] * 2


def test_ddp_averages_the_gradients(group):
    def gradient(ctx):
        import torch

        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to(ctx.device))
        model(torch.full((4,), ctx.rank + 1.0, device=ctx.device)).backward()
        return model.module.weight.grad.tolist()

    assert group.run(gradient, timeout=60) == [[[1.5] * 4]] * 2


def test_values_keep_their_device(group):
    def add(ctx):
        import torch

        total = kc.all_reduce([torch.ones(2, device=ctx.device), torch.ones(2)])
        return [(each.device.type, each.tolist()) for each in total]

    assert group.run(add, timeout=60) == [[("cuda", [2, 2]), ("cpu", [2, 2])]] * 2


def test_cupy_arrays_stay_cupy_arrays(group):
    pytest.importorskip("cupy")

    def add(ctx):
        import cupy

        total = kc.all_reduce(cupy.arange(3))
        return type(total) is cupy.ndarray, total.tolist()

    assert group.run(add, timeout=60) == [(True, [0, 2, 4])] * 2
