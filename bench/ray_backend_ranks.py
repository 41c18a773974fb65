"""What each rank does in the ray backend's benchmark.

The libraries take turns in short bursts, so that noise on the machine falls on all alike.
Run by mpiexec, this measures two ranks on one host beside Open MPI, and prints JSON.
"""

import functools
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

import kubecollective as kc
from bench import peak_memory
from kubecollective_worker import ray_backend
from kubecollective_worker.host import environment
from kubecollective_worker.ray_backend import transport_choice

SIZES = [4, 256, 4 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20]
_ROUNDS = 11
_BURST_SECONDS = 0.04

Seconds = dict[str, float]


def time_in_turns(contenders: dict[str, Callable[[], object]], control: Any) -> Seconds:
    """The median over the rounds of each contender's median call, on the slowest rank."""

    def burst(call: Callable[[], object], count: int) -> float:
        dist.barrier(control)
        times = []
        for _ in range(count):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        slowest = torch.tensor(statistics.median(times))
        dist.all_reduce(slowest, dist.ReduceOp.MAX, control)
        return float(slowest)

    counts = {
        name: max(3, min(1000, int(_BURST_SECONDS / burst(call, 3))))
        for name, call in contenders.items()
    }
    rounds = [
        {name: burst(call, counts[name]) for name, call in contenders.items()}
        for _ in range(_ROUNDS)
    ]
    return {name: statistics.median(each[name] for each in rounds) for name in contenders}


def all_reduce(groups: dict[str, Any], sizes: Sequence[int], mpi: Any = None) -> dict[str, Seconds]:
    """Time an all-reduce of each size on each of the process groups, one of which is "gloo"."""
    figures = {}
    for size in sizes:
        tensor, other = torch.zeros(size // 4), torch.zeros(size // 4)
        contenders: dict[str, Callable[[], object]] = {
            name: functools.partial(dist.all_reduce, tensor, group=group)
            for name, group in groups.items()
        }
        for name, call in contenders.items():
            # Each rank adds another value, so that counting one rank twice gives a wrong sum.
            tensor.fill_(2 ** dist.get_rank())
            call()
            if not tensor.eq(2 ** dist.get_world_size() - 1).all():
                raise RuntimeError(f"Wrong sums from {name} at {size} bytes.")
        if mpi:
            array = tensor.numpy()
            contenders["mpi"] = functools.partial(mpi.COMM_WORLD.Allreduce, mpi.IN_PLACE, array)
            contenders["add"] = functools.partial(tensor.add_, other)
        tensor.zero_()
        figures[str(size)] = time_in_turns(contenders, groups["gloo"])
    return figures


def operations(size: int) -> dict[str, Callable[[Any], object]]:
    """Each kind of operation as a function of the process group. Its largest tensor has `size`."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    whole, other = torch.ones(size // 4), torch.ones(size // 4)
    part, parts = other.chunk(ranks)[rank], list(whole.chunk(ranks)) if rank == 0 else None

    def send(group: Any) -> None:
        """The first half of the ranks send to the second half, and then get it back."""
        for step in (dist.send, dist.recv) if rank < ranks // 2 else (dist.recv, dist.send):
            step(whole, (rank + ranks // 2) % ranks, group)

    return {
        "all-reduce": lambda group: dist.all_reduce(whole, dist.ReduceOp.MAX, group),
        "reduce": lambda group: dist.reduce(whole, 0, dist.ReduceOp.MAX, group),
        "broadcast": lambda group: dist.broadcast(whole, 0, group),
        "all-gather": lambda group: dist.all_gather_single(whole, part, group),
        "reduce-scatter": lambda group: dist.reduce_scatter_single(part, whole, group=group),
        "all-to-all": lambda group: dist.all_to_all_single(other, whole, group=group),
        "gather": lambda group: dist.gather(part, parts, 0, group),
        "scatter": lambda group: dist.scatter(part, parts, 0, group),
        "send and back": send,
    }


def ddp_step(gloo: Any) -> Seconds:
    def trainer(group: Any) -> Callable[[], None]:
        layers = [torch.nn.Linear(2048, 2048) for _ in range(6)]  # 25.2 million parameters
        model = torch.nn.parallel.DistributedDataParallel(
            torch.nn.Sequential(*layers), process_group=group
        )
        optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(16, 2048)

        def step() -> None:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

        return step

    return time_in_turns({"ray": trainer(None), "gloo": trainer(gloo)}, gloo)


# What follows runs in a group whose backend is `ray`.


def all_reduce_in_group(ctx: Any, sizes: Sequence[int], through_ray: bool) -> dict[str, Seconds]:
    groups = {"ray": dist.group.WORLD, "gloo": _gloo(ctx)}
    if through_ray:
        with environment.changed({transport_choice.VARIABLE: "ray"}):
            groups["through Ray"] = dist.new_group()
    return all_reduce(groups, sizes)


def leaders_alone(ctx: Any, size: int) -> Seconds:
    """Gloo's all-reduce among all ranks, and among only the first rank of each pod."""
    tensor = torch.zeros(size // 4)
    firsts = [rank for rank, local in enumerate(kc.all_gather(ctx.local_rank)) if local == 0]
    groups = {"gloo": _gloo(ctx), "leaders": dist.new_group(firsts, backend="gloo")}

    def call(name: str) -> None:
        if name == "gloo" or ctx.rank in firsts:
            dist.all_reduce(tensor, group=groups[name])

    return time_in_turns({name: functools.partial(call, name) for name in groups}, _gloo(ctx))


def operations_in_group(ctx: Any, size: int) -> dict[str, Seconds]:
    groups = {"ray": dist.group.WORLD, "gloo": _gloo(ctx)}
    return {
        kind: time_in_turns(
            {name: functools.partial(call, group) for name, group in groups.items()}, _gloo(ctx)
        )
        for kind, call in operations(size).items()
    }


def ddp_step_in_group(ctx: Any) -> Seconds:
    return ddp_step(_gloo(ctx))


def extra_memory(ctx: Any, size: int) -> dict[str, int]:
    """The bytes that each collective takes beyond its tensors, as the first of a process group."""
    found = {}
    for kind, call in operations(size).items():
        if kind != "send and back":  # A message that comes before its receive must be kept.
            group = dist.new_group()
            found[kind] = peak_memory.extra_bytes(functools.partial(call, group))
            dist.destroy_process_group(group)
    return found


def _gloo(ctx: Any) -> Any:
    if "gloo" not in ctx.state:
        torch.set_num_threads(1)
        ctx.state["gloo"] = dist.new_group(backend="gloo")
    return ctx.state["gloo"]


def _under_mpiexec(store: str) -> None:
    from mpi4py import MPI

    torch.set_num_threads(1)
    ray_backend.register()
    rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    dist.init_process_group("ray", f"file://{store}", rank=rank, world_size=size)
    gloo = dist.new_group(backend="gloo")
    figures = all_reduce({"ray": dist.group.WORLD, "gloo": gloo}, SIZES, MPI)
    dist.destroy_process_group()
    if rank == 0:
        print(json.dumps(figures))


if __name__ == "__main__":
    _under_mpiexec(sys.argv[1])
