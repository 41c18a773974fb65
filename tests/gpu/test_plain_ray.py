"""NCCL groups over the user's own actors, whose processes nobody would replace."""

import os

import cloudpickle
import pytest
import ray

import kubecollective as kc
from hack import nccl
from tests import pairing_cases

cloudpickle.register_pickle_by_value(pairing_cases)


@pytest.fixture(scope="module")
def actors(rehearsal):
    class Worker:
        def pid(self):
            return os.getpid()

        def on_formed(self, ctx):
            import torch

            ctx.state["subgroup"] = torch.distributed.new_group()
            # NCCL's first collective connects the ranks, and returns only when all are there.
            torch.distributed.all_reduce(
                torch.ones(1, device=ctx.device), group=ctx.state["subgroup"]
            )

    with pytest.MonkeyPatch.context() as patch:
        for name, value in nccl.variables(3, rehearsal, host_per_rank=True).items():
            patch.setenv(name, value)
        ray.init("local", num_cpus=1, num_gpus=3, include_dashboard=False, log_to_driver=False)
    try:
        yield [ray.remote(num_gpus=1, num_cpus=0)(Worker).remote() for _ in range(3)]
    finally:
        ray.shutdown()


def total(group):
    def add(ctx):
        import torch

        value = torch.tensor([ctx.rank + 1], device=ctx.device)
        torch.distributed.all_reduce(value)
        return value

    return [int(value) for value in group.run(add, timeout=60)]


def test_nothing_that_one_call_began_pairs_with_a_later_call(actors):
    group = kc.create_collective_group(actors, "nccl")
    try:
        for case in pairing_cases.UNPAIRED + pairing_cases.HARMLESS:
            if case not in pairing_cases.NOT_ON_NCCL:
                pairing_cases.check(case, group)
    finally:
        kc.destroy_collective_group(group)


def test_the_actors_outlive_a_stray_collective_a_hang_and_the_death_of_a_peer(actors):
    def begin(ctx, ranks, seconds=0):
        import time

        import torch

        if ctx.rank not in ranks:
            return time.sleep(seconds)
        value = torch.tensor([100], device=ctx.device)
        torch.distributed.all_reduce(value, group=ctx.state["subgroup"])
        return seconds and value.item()

    def lose_a_peer(ctx):
        import os

        import torch

        value = torch.ones(1, device=ctx.device)
        if ctx.rank == 2:
            os.kill(os.getpid(), 9)
        torch.distributed.all_reduce(value)
        return value.item()

    pids = ray.get([actor.pid.remote() for actor in actors])
    group = kc.create_collective_group(actors, "nccl")
    assert total(group) == [6] * 3
    with pytest.raises(kc.RankError, match="ranks 1-2 returned without a collective"):
        group.run(begin, [0], timeout=60)
    assert total(group) == [6] * 3
    with pytest.raises(TimeoutError):
        group.run(begin, [0, 1], 600, timeout=1)
    assert total(group) == [6] * 3

    with pytest.raises(kc.RankError) as raised:
        group.run(lose_a_peer, timeout=60)
    assert raised.value.rank == 2
    kc.destroy_collective_group(group)
    survivors = kc.create_collective_group(actors[:2], "nccl")
    assert total(survivors) == [3] * 2

    def time_out(ctx):
        import datetime
        import time

        import torch

        brief = torch.distributed.new_group(timeout=datetime.timedelta(seconds=1))
        value = torch.ones(1, device=ctx.device)
        torch.distributed.all_reduce(value, group=brief)
        time.sleep(60 * ctx.rank)
        torch.distributed.all_reduce(value, group=brief)
        return value.tolist()

    with pytest.raises(kc.RankError, match="timed out"):
        survivors.run(time_out, timeout=60)
    assert total(survivors) == [3] * 2
    assert ray.get([actor.pid.remote() for actor in actors[:2]]) == pids[:2]
    kc.destroy_collective_group(survivors)
