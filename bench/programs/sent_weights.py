"""What the ranks run for the weights benchmark."""

import time
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard

import kubecollective as kc
from bench import peak_memory

WIDTH, KEYS, HIDDEN, WORDS, LAYERS = 1024, 256, 2816, 32_000, 12
SENT = torch.bfloat16


def language_model(dtype: torch.dtype) -> Any:
    """The tensors of a Llama with 201 million parameters: 111, from 2 kB to 66 MB in bfloat16."""

    def tensors(*shapes: tuple[int, ...]) -> Any:
        return nn.ParameterList(torch.full(shape, 0.5, dtype=dtype) for shape in shapes)

    def module(*children: Any) -> Any:
        return nn.Sequential(*children)

    attention = [(WIDTH,), (WIDTH, WIDTH), (KEYS, WIDTH), (KEYS, WIDTH), (WIDTH, WIDTH)]
    feed_forward = [(WIDTH,), (HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN)]
    layers = (module(tensors(*attention, *feed_forward)) for _ in range(LAYERS))
    return module(tensors((WORDS, WIDTH)), *layers, tensors((WIDTH,), (WORDS, WIDTH)))


def build(ctx: kc.Context, kind: str, dtype: str) -> int:
    """Returns the bytes of one update."""
    ctx.state.pop("model", None)
    sends = ctx.role == "trainer"
    model = language_model(getattr(torch, dtype) if sends else SENT)
    size: int = sum(each.numel() for each in model.parameters()) * SENT.itemsize
    if sends and kind == "DDP":
        model = nn.parallel.DistributedDataParallel(model, init_sync=False)
    elif sends:
        for each in (*model[1:-1], model):
            fully_shard(each)
    ctx.state.update(model=model, raw=torch.ones(size, dtype=torch.uint8))
    return size


def timed_update(ctx: kc.Context, name: str) -> float:
    """Seconds from when all the link's ranks are there, until all have everything."""
    link = _link(ctx, name)
    kc.barrier(group=ctx.group)
    if link is not None:
        kc.barrier(group=link)
    start = time.perf_counter()
    _update(ctx, link)
    return 0.0 if link is None else time.perf_counter() - start


def timed_broadcast(ctx: kc.Context, name: str) -> float:
    if (link := _link(ctx, name)) is None:
        return 0.0
    kc.barrier(group=link)
    start = time.perf_counter()
    dist.broadcast(ctx.state["raw"], group_src=0, group=link)
    return time.perf_counter() - start


def extra_memory(ctx: kc.Context, name: str, staging: str | None = None) -> int:
    """By how much one update raises the peak of resident memory."""
    link = _link(ctx, name)
    return peak_memory.extra_bytes(lambda: _update(ctx, link, staging))


def _link(ctx: kc.Context, name: str) -> Any:
    left_out = name.startswith("first") and ctx.role == "trainer" and ctx.rank > 0
    return None if left_out else ctx.link(name)


def _update(ctx: kc.Context, link: Any, staging: str | None = None) -> None:
    model = ctx.state["model"]
    if ctx.role == "rollout":
        kc.receive_weights(model, link, staging=staging)
    elif isinstance(model, FSDPModule) and (link is None or link.size() <= ctx.world_size):
        kc.send_weights(model, link, dtype=SENT, gather_over=ctx.group)
    elif link is not None:
        kc.send_weights(model, link, dtype=SENT)
