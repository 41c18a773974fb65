"""The ray backend across two nodes, where pods really share nothing."""

import pytest

import kubecollective as kc
from hack.groups import on_each_node

ROLE = on_each_node({"replicas": 2, "ranksPerPod": 2})
JOB = """
import sys, torch, torch.distributed as dist, kubecollective as kc
dist.init_process_group("ray")
assert dist.group.WORLD.transport == sys.argv[1]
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
    assert first.verification.transport == "Gloo"
    expected = [("ray", [6], [(rank + 2) % 4], 2) for rank in range(4)]
    with kc.connect(group.name, namespace) as client:
        assert client.run(compute, timeout=60) == expected
        with pytest.raises((kc.GroupReformed, kc.RankError)):
            client.run(die, timeout=60)
        assert group.wait_ready(after_epoch=first.epoch).last_failure.rank == 2
        assert client.run(compute, timeout=60) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "transport"), [("auto", "Gloo"), ("ray", "Ray")])
def test_a_job_names_the_backend_and_imports_nothing_for_it(apply, setting, transport):
    role = ROLE | {"command": ["python", "-c", JOB, transport]}
    env = [{"name": "KUBECOLLECTIVE_TRANSPORT", "value": setting}]
    group = apply("job", {"backend": "ray", "env": env, "workers": [role]})
    status = group.wait(lambda status: status.completion_time, "the job's end", timeout=240)
    assert (status.phase, status.restarts) == ("Succeeded", 0)
    assert status.verification.transport == transport


@pytest.mark.slow
@pytest.mark.parametrize(("interface", "transport"), [("eth0", "Gloo"), ("lo", "Ray")])
def test_a_role_and_a_link_go_through_ray_if_their_pods_cannot_reach_each_other(
    apply, namespace, interface, transport
):
    def add(ctx):
        import torch
        import torch.distributed as dist

        tensor = torch.ones(1_000_000)
        dist.all_reduce(tensor, group=ctx.link("both"))
        return tensor.unique().tolist()

    roles = [on_each_node({"role": "two", "replicas": 2}), {"role": "one"}]
    link = {"name": "both", "backend": "ray", "members": [{"role": "two"}, {"role": "one"}]}
    env = [{"name": "GLOO_SOCKET_IFNAME", "value": interface}]
    spec = {"backend": "ray", "env": env, "workers": roles, "links": [link]}
    status = apply("reach", spec | {"recovery": {"standby": False}}).wait_ready()
    assert (status.verification.transport, status.links[0].transport) == (transport, transport)
    with kc.connect("reach", namespace) as client:
        sums = client.together({"two": add, "one": add}, timeout=60)
    assert sums == {"two": [[3], [3]], "one": [[3]]}
