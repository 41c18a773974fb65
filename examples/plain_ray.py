"""A collective group over your own actors, on any Ray cluster and with no Kubernetes.

Run it with `python examples/plain_ray.py`. It starts a local Ray unless RAY_ADDRESS names one.
"""

import ray
import torch
import torch.distributed as dist

import kubecollective as kc


@ray.remote
class Shard:
    def __init__(self, values):
        self.values = torch.tensor(values)

    def total(self):
        total = self.values.sum()
        dist.all_reduce(total)
        return total.item()


def largest(ctx):
    return kc.all_reduce(ctx.actor.values.max().item(), op="max")


def fails_on_rank_one(ctx):
    if ctx.rank == 1:
        raise ValueError("bad batch")
    dist.barrier()


if __name__ == "__main__":
    ray.init()
    shards = [Shard.remote([1, 2]), Shard.remote([3, 4])]
    group = kc.create_collective_group(shards, "gloo", name="shards")

    print("total:", group.call("total"))
    print("largest:", group.run(largest))
    try:
        group.run(fails_on_rank_one)
    except kc.RankError as error:
        print("caught:", error.message)
    print("total again:", group.call("total"))

    kc.destroy_collective_group(group)
