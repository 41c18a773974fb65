"""GPU groups. The first test has GPUs only in the scheduler's books; the others need real ones."""

import pytest

import kubecollective as kc
from hack import paths
from tests.e2e.inspection import reason

TAINT = "nvidia.com/gpu=present:NoSchedule"


def test_the_gpu_example_is_accepted(cluster, namespace):
    example = str(paths.ROOT / "examples/gpu.yaml")
    answer = cluster.kubectl("apply", "-n", namespace, "--dry-run=server", "-f", example)
    assert "h100 created" in answer


def test_gpu_pods_find_their_product_and_a_missing_cuda_is_named(local_cluster, apply):
    def binding(ctx):
        import os

        return os.environ["CUDA_VISIBLE_DEVICES"], ctx.seat.gpu

    cluster, (other, wanted, *_) = local_cluster, local_cluster.nodes
    role = {"ranksPerPod": 2, "gpu": {"count": 4, "product": "Wanted"}}
    with cluster.advertise_gpus(other, 8, "Other"), cluster.advertise_gpus(wanted, 8, "Wanted"):
        cluster.kubectl("taint", "node", wanted, TAINT)
        try:
            gloo = apply("gloo", {"backend": "gloo", "workers": [role]})
            spec = {"workers": [role | {"ranksPerPod": 1}], "timeouts": {"provisioningSeconds": 5}}
            nccl = apply("nccl", spec)
            assert gloo.wait_ready().workers[0].pods[0].node == wanted
            (head,) = gloo.pods("head")
            assert head["spec"]["nodeName"] != wanted
            assert "nvidia.com/gpu" not in str([c["resources"] for c in head["spec"]["containers"]])
            with kc.connect(gloo.name, gloo.namespace) as client:
                assert client.run(binding, timeout=60) == [("0,1,2,3", 0), ("0,1,2,3", 2)]

            status = nccl.wait(lambda s: reason(s, "Stalled") == "NoCUDA", "NoCUDA")
            assert "NCCL needs CUDA" in status.condition("Ready").message
            assert (status.backend, status.restarts) == ("nccl", 0)
        finally:
            cluster.kubectl("taint", "node", wanted, f"{TAINT}-")


@pytest.fixture
def real_gpus(cluster):
    query = r"-o=jsonpath={..status.allocatable.nvidia\.com/gpu}"
    count = sum(map(int, cluster.kubectl("get", "nodes", query).split()))
    if not count:
        pytest.skip("no node of this cluster offers a GPU")
    return min(count, 2)


@pytest.mark.gpu
def test_nccl_is_verified_before_ready_and_heals_with_new_processes(apply, real_gpus):
    def reduce(ctx):
        import os

        import torch

        total = torch.tensor([ctx.rank + 1], device=ctx.device)
        torch.distributed.all_reduce(total)
        return os.getpid(), total.is_cuda, total.item()

    group = apply("nccl", {"workers": [{"replicas": real_gpus, "gpu": {"count": 1}}]})
    status = group.wait_ready(timeout=400)
    assert status.verification.first_collective_seconds > 0
    with kc.connect(group.name, group.namespace) as client:
        before = client.run(reduce, timeout=60)
        with pytest.raises(kc.GroupReformed):
            client.rank(0).run(lambda ctx: __import__("os")._exit(1), timeout=60)
        after = client.run(reduce, timeout=180)
    for old, new in zip(before, after, strict=True):
        assert old[0] != new[0]
        assert old[1:] == new[1:] == (True, real_gpus * (real_gpus + 1) // 2)
