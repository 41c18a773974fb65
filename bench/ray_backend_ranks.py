"""What each rank does in the ray backend's benchmark.

The libraries take turns in short bursts, so that noise on the machine falls on all alike.
Run by mpiexec, this measures two ranks on one host and prints the figures as JSON.
"""

import functools
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

SIZES = [4, 256, 4 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20]
_ROUNDS = 7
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


def all_reduce(gloo: Any, mpi: Any = None) -> dict[str, Seconds]:
    """Time an all-reduce of each size. The default process group must use the ray backend."""
    figures = {}
    for size in SIZES:
        tensor, other = torch.zeros(size // 4), torch.zeros(size // 4)
        contenders: dict[str, Callable[[], object]] = {
            "ray": functools.partial(dist.all_reduce, tensor),
            "gloo": functools.partial(dist.all_reduce, tensor, group=gloo),
        }
        if mpi:
            array = tensor.numpy()
            contenders["mpi"] = functools.partial(mpi.COMM_WORLD.Allreduce, mpi.IN_PLACE, array)
            contenders["add"] = functools.partial(tensor.add_, other)
        # Each rank adds another value, so that counting one rank twice gives a wrong sum.
        dist.all_reduce(tensor.fill_(2 ** dist.get_rank()))
        if not tensor.eq(2 ** dist.get_world_size() - 1).all():
            raise RuntimeError(f"Wrong sums at {size} bytes.")
        tensor.zero_()
        figures[str(size)] = time_in_turns(contenders, gloo)
    return figures


def in_a_group(ctx: Any) -> dict[str, Seconds]:
    torch.set_num_threads(1)
    return all_reduce(dist.new_group(backend="gloo"))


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


def _under_mpiexec(store: str) -> None:
    from mpi4py import MPI

    from kubecollective_worker import ray_backend

    torch.set_num_threads(1)
    ray_backend.register()
    rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    dist.init_process_group("ray", f"file://{store}", rank=rank, world_size=size)
    gloo = dist.new_group(backend="gloo")
    figures = {**all_reduce(gloo, MPI), "ddp": ddp_step(gloo)}
    dist.destroy_process_group()
    if rank == 0:
        print(json.dumps(figures))


if __name__ == "__main__":
    _under_mpiexec(sys.argv[1])
