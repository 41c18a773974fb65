"""The ray backend across two nodes, where pods really share nothing."""

import pytest

import kubecollective as kc
from hack.groups import on_each_node

ROLE = on_each_node({"replicas": 2, "ranksPerPod": 2})
JOB = """
import torch, torch.distributed as dist, kubecollective as kc
dist.init_process_group("ray")
tensor = torch.full((1_000_000,), float(dist.get_rank()))
dist.all_reduce(tensor)
assert tensor.eq(6).all() and kc.all_gather(dist.get_rank()) == [0, 1, 2, 3]
"""


def test_a_warm_group_computes_and_forms_again_when_a_leader_dies(apply, namespace):
    def compute(ctx):
        import os

        import torch
        import torch.distributed as dist

        tensor, received = torch.full((3_000_001,), float(ctx.rank)), torch.empty(100_000)
        dist.all_reduce(tensor)
        dist.isend(torch.full((100_000,), float(ctx.rank)), (ctx.rank + 2) % 4).wait()
        dist.recv(received, (ctx.rank + 2) % 4)
        pods = kc.all_reduce({os.uname().nodename}, "or")
        return dist.get_backend(), tensor.unique().tolist(), received.unique().tolist(), len(pods)

    def die(ctx):
        import os

        if ctx.rank == 2:
            os.kill(os.getpid(), 9)
        kc.barrier()

    group = apply("warm", {"backend": "ray", "workers": [ROLE]})
    first = group.wait_ready()
    assert len({pod.node for pod in first.workers[0].pods}) == 2
    expected = [("ray", [6], [(rank + 2) % 4], 2) for rank in range(4)]
    with kc.connect(group.name, namespace) as client:
        assert client.run(compute, timeout=60) == expected
        with pytest.raises((kc.GroupReformed, kc.RankError)):
            client.run(die, timeout=60)
        assert group.wait_ready(after_epoch=first.epoch).last_failure.rank == 2
        assert client.run(compute, timeout=60) == expected


@pytest.mark.slow
def test_a_job_names_the_backend_and_imports_nothing_for_it(apply):
    group = apply("job", {"backend": "ray", "workers": [ROLE | {"command": ["python", "-c", JOB]}]})
    status = group.wait(lambda status: status.completion_time, "the job's end", timeout=240)
    assert (status.phase, status.restarts) == ("Succeeded", 0)
