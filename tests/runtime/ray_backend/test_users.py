"""DDP, FSDP, ray.util.collective and torch's own tests work on the ray backend."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.runtime.ray_backend.ranks import Process

QUICK_TORCH_TESTS = [
    "all_gather_coalesced_simple",
    "all_gather_object_subgroup",
    "all_reduce_coalesced_max",
    "batch_isend_irecv_gloo_tags",
    "DistributedDataParallelCPU",
    "monitored_barrier_gloo",
    "send_recv_any_source",
    "sparse_all_reduce_sum",
]


def train(rank, wrapper):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(300, 401), torch.nn.Tanh(), torch.nn.Linear(401, 3))
    if wrapper == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.1)
    elif wrapper == "fsdp":
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    else:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    torch.manual_seed(rank)
    batch, losses = torch.randn(8, 300), []
    for _ in range(4):
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "fully_shard"])
def test_training_gives_the_losses_that_it_gives_on_gloo(ranks, wrapper):
    expected = ranks.run("aa", train, wrapper, backend="gloo")
    assert expected[0][-1] < expected[0][0]
    assert ranks.run("aa", train, wrapper) == expected
    assert ranks.run("ab", train, wrapper) == expected
    assert ranks.run("AB", train, wrapper) == expected


def test_ray_util_collective_takes_the_backend_by_name(driver):
    def run():
        import ray
        from ray.util import collective

        @ray.remote(num_cpus=0)
        class Member:
            def work(self, rank):
                import os

                from kubecollective_worker import ray_backend

                os.environ["KUBECOLLECTIVE_LOCALITY"] = str(rank)
                ray_backend.register()
                collective.init_collective_group(2, rank, "ray", "pair")
                total, least, copy = (np.full(3, rank + 1.0) for _ in range(3))
                parts, share = [np.empty(3), np.empty(3)], np.empty(3)
                collective.allreduce(total, "pair")
                collective.reduce(least, 1, "pair", collective.types.ReduceOp.MIN)
                collective.allgather(parts, copy, "pair")
                collective.reducescatter(share, parts, "pair")
                collective.broadcast(copy, 1, "pair")
                (collective.recv if rank else collective.send)(share, 1 - rank, "pair")
                assert collective.get_group_handle("pair")._group.transport == "Gloo"
                collective.destroy_collective_group("pair")
                return [array[0] for array in (total, least, copy, *parts, share)]

        members = [Member.options(resources={node: 0.01}).remote() for node in "ab"]
        return ray.get([member.work.remote(rank) for rank, member in enumerate(members)])

    assert driver.call(run) == [[3, 1, 2, 1, 2, 2]] * 2


def test_a_sample_of_torchs_own_backend_tests_passes():
    def run():
        from tests.runtime.ray_backend.torch_suite import Suite

        suite = Suite(world_size=3)
        return {name: suite.run(f"test_{name}", "ray") for name in QUICK_TORCH_TESTS}

    process = Process()
    try:
        outcomes = process.call(run)
    finally:
        process.kill()
    assert {name: result for name, result in outcomes.items() if result[0] != "passed"} == {}


def test_an_installed_package_needs_no_import_and_one_pod_needs_no_ray():
    if not hasattr(dist.Backend, "_ensure_backend_registered"):
        pytest.skip("this torch does not look for backends among entry points")
    script = (
        "import sys, torch, torch.distributed as dist\n"
        "dist.init_process_group('ray', store=dist.HashStore(), rank=0, world_size=1)\n"
        "dist.all_reduce(torch.ones(1), async_op=True).wait()\n"
        "print(dist.get_backend(), 'ray' in sys.modules)\n"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "ray False\n"), done.stderr


def use_operators(rank):
    from torch.distributed import _functional_collectives as functional

    with torch.autograd.profiler.profile() as profile:
        dist.all_reduce(torch.ones(3))
    assert "ray:all_reduce" in [event.name for event in profile.function_events]
    assert functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD).tolist() == [2, 2]
    tensor = torch.tensor([rank])
    torch.ops.c10d.broadcast_([tensor], dist.group.WORLD.boxed(), 1, 0, True, -1)
    dist.barrier()
    assert tensor.item() == 1


def test_the_profiler_and_torchs_operators_reach_the_backend(ranks):
    ranks.run("aa", use_operators)
