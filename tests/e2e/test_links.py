"""Roles and links, on the example of a trainer that sends its weights to rollout ranks."""

import runpy
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

import kubecollective as kc
from hack import paths
from hack.groups import on_each_node
from tests.e2e.inspection import pod_of, send_signal

EXAMPLE = paths.ROOT / "examples/links"
SPEC = yaml.safe_load((EXAMPLE / "group.yaml").read_text())["spec"]


@pytest.fixture(scope="module")
def group(apply_for_module):
    group = apply_for_module("rl", SPEC | {"workers": list(map(on_each_node, SPEC["workers"]))})
    group.wait_ready(timeout=240)
    return group


@pytest.fixture
def client(group):
    with kc.connect(group.name, group.namespace) as client:
        yield client


def identify(client, role):
    return client.role(role).run(lambda ctx: (__import__("os").getpid(), ctx.epoch), timeout=60)


def broadcaster():
    def send(ctx, value):
        import torch

        if ctx.rank == 0:
            torch.distributed.broadcast(
                torch.tensor([value]), group_src=0, group=ctx.link("weights")
            )

    def receive(ctx, _):
        import torch

        value = torch.tensor([-1])
        torch.distributed.broadcast(value, group_src=0, group=ctx.link("weights"))
        return value.item()

    return {"trainer": send, "rollout": receive}


def test_each_role_has_its_own_world_and_the_link_is_in_the_status(group, client):
    def world(ctx):
        import os

        import torch.distributed as dist

        return ctx.group.size(), dist.is_initialized(), os.environ.get("TEMPERATURE")

    (link,) = group.status.links
    assert (link.name, link.backend, link.world_size, link.ready) == ("weights", "gloo", 3, True)
    assert client.role("trainer").run(world, timeout=60) == [(2, True, None)] * 2
    assert client.role("rollout").run(world, timeout=60) == [(2, False, "0.7")] * 2
    with pytest.raises(kc.RankError, match="not in a link named 'weights'"):
        client.role("trainer").rank(1).run(lambda ctx: ctx.link("weights"), timeout=60)


def test_members_can_build_a_communicator_of_their_own(client):
    def meet(ctx):
        import torch.distributed as dist

        if (ctx.role, ctx.rank) == ("trainer", 1):
            return None
        at = ctx.rendezvous("weights")
        store = dist.TCPStore(at.master_address, at.master_port, at.world_size, at.rank == 0)
        gloo = dist.ProcessGroupGloo(store, at.rank, at.world_size)
        gloo.barrier().wait()
        return at.rank, at.rank_offset, at.world_size

    assert client.together({"trainer": meet, "rollout": meet}, timeout=60) == {
        "trainer": [(0, 0, 3), None],
        "rollout": [(1, 1, 3), (2, 1, 3)],
    }


def test_the_steps_of_two_clients_never_cross(group):
    def drive(first):
        with kc.connect(group.name, group.namespace) as client:
            values = range(first, first + 100)
            found = [client.together(broadcaster(), value, timeout=60) for value in values]
        return [step["rollout"] for step in found] == [[value] * 2 for value in values]

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(drive, [0, 1000])) == [True, True]


def test_a_side_that_raises_frees_the_other_and_pairs_with_nothing(client):
    trainers = identify(client, "trainer")
    with pytest.raises(kc.RankError, match="ZeroDivisionError"):
        client.together(broadcaster() | {"rollout": lambda ctx, _: 1 / 0}, 1, timeout=60)
    assert client.together(broadcaster(), 2, timeout=60)["rollout"] == [2, 2]
    assert identify(client, "trainer") == trainers


def test_a_call_that_is_blocked_on_a_link_raises_when_a_peer_dies(group):
    def wait_for_rollout(ctx):
        import torch

        link = ctx.link("weights")
        print("waiting")
        torch.distributed.recv(torch.zeros(1), group_src=2, group=link)

    def kill_a_bystander(*_):
        send_signal(group, pod_of(group, 0, role=1).name, "KILL", victim)

    with kc.connect(group.name, group.namespace, output=kill_a_bystander) as client:
        trainers, victim = identify(client, "trainer"), identify(client, "rollout")[0][0]
        with pytest.raises(kc.RankError):
            client.role("trainer").rank(0).run(wait_for_rollout, timeout=30)
        assert identify(client, "trainer") == trainers
    failure = group.wait(lambda s: s.last_failure and s.phase == "Ready", "the blame").last_failure
    assert (failure.role, failure.rank) == ("rollout", 0)


@pytest.mark.slow
def test_the_example_outlives_a_rollout_pod_and_ends_with_equal_weights(group, client):
    def delete_halfway(step):
        if step == 5:
            group.kubectl("delete", "pod", victim)

    victim, trainers = pod_of(group, 1, role=1).name, identify(client, "trainer")
    example = runpy.run_path(str(EXAMPLE / "loop.py"))
    trained, served = example["loop"](client, steps=10, after_step=delete_halfway)
    group.wait(lambda s: s.last_failure.pod == victim and s.phase == "Ready", "the new pod")
    assert pod_of(group, 1, role=1).name != victim
    assert served == trained == [trained[0]] * 2
    assert identify(client, "trainer") == trainers
    assert client.role("trainer").run(lambda ctx: ctx.state["steps"]) == [10, 10]


@pytest.mark.slow
def test_resizing_one_role_leaves_the_other_running(group, client):
    trainers, before = identify(client, "trainer"), group.status
    for replicas in (1, 2):
        trainer, rollout = map(on_each_node, SPEC["workers"])
        group.patch({"workers": [trainer, rollout | {"replicas": replicas}]})
        status = group.wait_ready(after_epoch=group.status.epoch)
        assert (status.world_size, status.links[0].world_size) == (2 + replicas, 1 + replicas)
        assert status.workers[0] == before.workers[0]
        assert status.workers[1].pods[0] == before.workers[1].pods[0]
        with pytest.raises(kc.GroupReformed):
            client.together(broadcaster(), 0, timeout=60)
        assert client.together(broadcaster(), 7, timeout=60)["rollout"] == [7] * replicas
    assert identify(client, "trainer") == trainers
    assert (status.restarts, status.last_failure) == (before.restarts, before.last_failure)
