"""Runs in a head pod: a warm `run` of one all-reduce, and a bare Ray call that does the same.

Both reach the same actors. They take turns in short bursts, so that both meet the same noise.
"""

import json
import operator
import time
from collections.abc import Callable
from typing import Any

import ray

import kubecollective as kc

BURSTS = 20
CALLS = 100


def all_reduce(ctx: object = None) -> float:
    import torch

    value = torch.ones(1)
    torch.distributed.all_reduce(value)
    return float(value.item())


def handle(ctx: kc.Context) -> Any:
    return ray.get_runtime_context().current_actor


def main() -> None:
    ray.init(logging_level="ERROR")
    group = kc.connect()
    actors = group.run(handle)
    # The function is sent only this once, so that calling it is like calling an actor's method.
    ray.get([a.__ray_call__.remote(setattr, "all_reduce", all_reduce) for a in actors])
    method = operator.methodcaller("all_reduce")
    ways: dict[str, Callable[[], list[float]]] = {
        "run": lambda: group.run(all_reduce),
        "ray": lambda: ray.get([actor.__ray_call__.remote(method) for actor in actors]),
    }
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(BURSTS):
        for name, way in ways.items():
            for _ in range(CALLS):
                start = time.perf_counter()
                results = way()
                seconds[name].append(time.perf_counter() - start)
                if results != [len(actors)] * len(actors):
                    raise RuntimeError(f"{name} gave {results}")
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
