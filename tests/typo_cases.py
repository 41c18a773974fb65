"""Models that train through a typo. Register this module to be pickled by value."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import kubecollective as kc
from kubecollective_worker.process_groups import kept_groups

keeps_groups = pytest.mark.skipif(not kept_groups.SUPPORTED, reason="it needs torch 2.16")

STEPS = 4
WIDTH = 12
_SECONDS = 120


class _Typo(nn.Module):
    """Raises in the pass that `where` names."""

    where = ""

    def forward(self, x):
        _raise_if(self.where == "in forward")
        x = x.tanh()
        if self.where == "in backward":
            x.register_hook(lambda _: _raise_if(True))
        return x


def _raise_if(condition):
    if condition:
        raise NameError("modle")


def _summed(_, bucket):
    """A communication hook whose loss would show: it adds the gradients, and does not average."""
    work = dist.all_reduce(bucket.buffer(), async_op=True)
    return work.get_future().then(lambda done: done.value()[0])


def build(ctx, kind):
    torch.manual_seed(0)
    typo = _Typo()
    first, second, third = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
    model = nn.Sequential(first, typo, second, third).to(ctx.device)
    model.register_buffer("unused", torch.ones(1, device=ctx.device))  # DDP broadcasts it.
    if kind.startswith("ddp"):
        options = {"bucket_cap_mb": 1e-4, "find_unused_parameters": kind == "ddp, unused"}
        model = nn.parallel.DistributedDataParallel(model, static_graph="static" in kind, **options)
        if "static" in kind:
            model.register_comm_hook(None, _summed)
    else:
        model = _sharded(ctx, model, kind)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    ctx.state["training"] = model, optimizer, typo


def _sharded(ctx, model, kind):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    shape = (ctx.world_size,) if kind.startswith("fsdp") else (ctx.world_size // 2, 2)
    mesh = dist.init_device_mesh(ctx.device.type, shape, mesh_dim_names=("a", "b")[: len(shape)])
    if kind == "tensor parallel":
        plan = {"2": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, mesh["b"], plan)
        mesh = mesh["a"]
    for layer in (model[0], model[2], model):
        fully_shard(layer, mesh=mesh)
    if kind == "fsdp, prefetching":
        model.set_modules_to_forward_prefetch([model[0], model[2]])
        model._set_unshard_async_op(True)
    return model


def step(ctx, number, where="", ranks=()):
    """It clears the gradients last, so it would add to any that a failed step had left."""
    model, optimizer, typo = ctx.state["training"]
    typo.where = where = where if ctx.rank in ranks else ""
    data = torch.Generator().manual_seed(number * 100 + ctx.rank // 2)
    _raise_if(where == "before forward")
    loss = model(torch.randn(4, WIDTH, generator=data).to(ctx.device)).square().mean()
    _raise_if(where == "before backward")
    loss.backward()
    _raise_if(where == "before step")
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def _weights(ctx):
    model, _, _ = ctx.state.pop("training")
    local = (each.to_local() if hasattr(each, "to_local") else each for each in model.parameters())
    return [value for each in local for value in each.flatten().tolist()]


def train(group, kind, typos):
    """Each rank's losses and weights. `typos` has, by step, where it fails first, and on whom."""
    group.run(build, kind, timeout=_SECONDS)
    losses = []
    for number in range(STEPS):
        if number in typos:
            with pytest.raises(kc.RankError, match=r"modle.*\n.*begin the step again"):
                group.run(step, number, *typos[number], timeout=_SECONDS)
        losses.append(group.run(step, number, timeout=_SECONDS))
    return torch.tensor(losses), torch.tensor(group.run(_weights, timeout=_SECONDS))


def assert_typos_change_nothing(group, kind, typos):
    # DDP may add its ranks' gradients in another order, until it has arranged its buckets again.
    error = 1e-6 if kind.startswith("ddp") else 0
    found, wanted = train(group, kind, typos), train(group, kind, {})
    torch.testing.assert_close(found, wanted, rtol=0, atol=error)
