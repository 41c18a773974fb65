"""The main job, in order: apply the smallest group, look at it, and delete it."""

import pytest
import yaml

import kubecollective as kc
from hack import paths
from hack.groups import on_each_node
from tests.e2e.inspection import reason, wait_until_nothing_is_left

SMALLEST = yaml.safe_load((paths.ROOT / "examples/smallest.yaml").read_text())
STEPS = ["Provisioned", "RanksAssigned", "RendezvousComplete", "Initialized", "Ready"]


@pytest.fixture(scope="module")
def group(cluster, module_namespace, apply_for_module):
    label = "pod-security.kubernetes.io/enforce=restricted"
    cluster.kubectl("label", "namespace", module_namespace, label)
    roles = [on_each_node(role) for role in SMALLEST["spec"]["workers"]]
    group = apply_for_module("demo", {"workers": roles})
    group.wait_ready(timeout=300)
    return group


def test_it_turns_ready_under_the_restricted_pod_security_level(group):
    status = group.status
    assert [(c.type, c.status) for c in status.conditions] == [(step, "True") for step in STEPS]
    assert (status.world_size, status.ready_ranks, status.backend) == (4, 4, "gloo")
    assert (status.epoch, status.restarts, status.last_failure) == (1, 0, None)
    assert status.verification.first_collective_seconds > 0
    assert status.verification.bus_bandwidth > 0


def test_each_step_is_announced_once_and_in_order(group):
    events = group.events()
    assert [event["reason"] for event in events if event["reason"] in STEPS] == STEPS
    assert {event["type"] for event in events} == {"Normal"}


def test_the_rank_table_tells_where_the_ranks_really_are(group):
    def locate(ctx):
        import socket

        import torch
        import torch.distributed as dist

        total = torch.tensor([ctx.rank + 1])
        dist.all_reduce(total)
        return socket.gethostname(), dist.get_rank(), total.item()

    (role,) = group.status.workers
    first, second = role.pods
    assert first.node < second.node
    assert (first.first_rank, second.first_rank) == (0, 2)
    with kc.connect(group.name, group.namespace) as client:
        found = client.run(locate, timeout=60)
    assert found == [(role.pods[rank // 2].name, rank, 10) for rank in range(4)]
    addresses = {pod["metadata"]["name"]: pod["status"]["podIP"] for pod in group.pods()}
    assert role.master_address.rpartition(":")[0] == addresses[first.name]


def test_shared_memory_is_large_and_no_kubernetes_credentials_are_mounted(group):
    script = (
        "import os, shutil; print(shutil.disk_usage('/dev/shm').total >= 2**30, "
        "os.path.exists('/var/run/secrets/kubernetes.io'))"
    )
    pod = group.status.workers[0].pods[0].name
    assert group.exec(pod, "python3", "-c", script).split() == ["True", "False"]


def test_kubectl_get_shows_the_phase_and_the_ranks(group):
    header, row = (line.split() for line in group.kubectl("get", "cg").splitlines())
    assert header[len(row) :] == ["STEP", "GOODPUT%", "STRAGGLER"]  # It has not trained.
    shown = dict(zip(header, row, strict=False))
    assert (shown["PHASE"], shown["READY"], shown["RANKS"]) == ("Ready", "4", "4")


def test_deleting_it_tears_everything_down_in_order(group):
    start = len(group.history)
    group.delete()
    group.wait_gone()
    assert group.pods() == []
    steps = dict.fromkeys(reason(seen.group.status, "TornDown") for seen in group.history[start:])
    steps.pop(None, None)
    steps.pop("StoppingPods", None)  # The pods may be gone before the operator looks again.
    assert list(steps) == ["DestroyingCommunicators", "RemovingCluster", "TornDown"]
    wait_until_nothing_is_left(group)
