"""A link between nodes, and changes to its pods. tests/local has the rest about links."""

import runpy

import pytest

import kubecollective as kc
from hack.groups import on_each_node
from tests.e2e.inspection import pod_of
from tests.link_calls import EXAMPLE, SPEC, broadcaster, identify

TRAINER, ROLLOUT = map(on_each_node, SPEC["workers"])


@pytest.fixture(scope="module")
def group(apply_for_module):
    spec = SPEC | {"workers": [TRAINER, ROLLOUT], "recovery": {"standby": False}}
    group = apply_for_module("rl", spec)
    group.wait_ready(timeout=240)
    return group


@pytest.fixture
def client(group):
    with kc.connect(group.name, group.namespace) as client:
        yield client


def test_a_link_carries_values_between_nodes(group, client):
    assert len({pod.node for pod in group.status.workers[1].pods}) == 2
    assert client.together(broadcaster(), 7, timeout=60)["rollout"] == [7, 7]


def test_the_example_sends_its_weights_between_nodes(client):
    trained, served = runpy.run_path(str(EXAMPLE / "loop.py"))["loop"](client, steps=2)
    assert served == trained == [trained[0]] * 2


def test_members_can_build_a_communicator_of_their_own(client):
    def rendezvous(ctx):
        import torch.distributed as dist

        if (ctx.role, ctx.rank) == ("trainer", 1):
            return None
        at = ctx.rendezvous("weights")
        store = dist.TCPStore(at.master_address, at.master_port, at.world_size, at.rank == 0)
        gloo = dist.ProcessGroupGloo(store, at.rank, at.world_size)
        gloo.barrier().wait()
        return at.rank, at.rank_offset, at.world_size

    assert client.together({"trainer": rendezvous, "rollout": rendezvous}, timeout=60) == {
        "trainer": [(0, 0, 3), None],
        "rollout": [(1, 1, 3), (2, 1, 3)],
    }


@pytest.mark.slow
def test_a_deleted_rollout_pod_is_replaced_and_the_trainer_keeps_its_processes(group, client):
    deleted, trainers = pod_of(group, 1, role=1).name, identify(client, "trainer")
    group.kubectl("delete", "pod", deleted)
    group.wait(
        lambda s: s.last_failure and s.last_failure.pod == deleted and s.phase == "Ready",
        "the new pod",
    )
    assert pod_of(group, 1, role=1).name != deleted
    assert identify(client, "trainer") == trainers


@pytest.mark.slow
def test_resizing_one_role_leaves_the_other_running(group, client):
    trainers, before = identify(client, "trainer"), group.status
    for replicas in (1, 2):
        group.patch({"workers": [TRAINER, ROLLOUT | {"replicas": replicas}]})
        status = group.wait_ready(after_epoch=group.status.epoch)
        assert (status.world_size, status.links[0].world_size) == (2 + replicas, 1 + replicas)
        assert status.workers[0] == before.workers[0]
        assert status.workers[1].pods[0] == before.workers[1].pods[0]
        with pytest.raises(kc.GroupReformed):
            client.together(broadcaster(), 0, timeout=60)
        assert client.together(broadcaster(), 7, timeout=60)["rollout"] == [7] * replicas
    assert identify(client, "trainer") == trainers
    assert (status.restarts, status.last_failure) == (before.restarts, before.last_failure)
