"""Roles and links, on the example of a trainer that sends its weights to rollout ranks."""

import runpy
from concurrent.futures import ThreadPoolExecutor

import pytest

import kubecollective as kc
from hack.waiting import wait_for
from kubecollective_worker.host import procfs
from tests.link_calls import EXAMPLE, SPEC, broadcaster, identify
from tests.local_groups import first_process, send_signal


@pytest.fixture(scope="module")
def group():
    spec = SPEC | {"recovery": {"standby": False}}
    with kc.local(spec, name="rl", timeout=240) as group, pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECOLLECTIVE_LOCAL", str(group.folder))
        yield group


@pytest.fixture
def client(group):
    with kc.connect() as client:
        yield client


def failure_once_ready(group, reason):
    def recovered():
        status = group.status()
        failure = status.last_failure
        return status.phase == "Ready" and failure and failure.reason == reason and failure

    return wait_for(recovered, f"the recovery from {reason}", 150)


def test_each_role_has_its_own_world_and_the_link_is_in_the_status(group, client):
    def world(ctx):
        import os

        import torch.distributed as dist

        return ctx.group.size(), dist.is_initialized(), os.environ.get("TEMPERATURE")

    (link,) = group.status().links
    assert (link.name, link.backend, link.world_size, link.ready) == ("weights", "gloo", 3, True)
    assert client.role("trainer").run(world, timeout=60) == [(2, True, None)] * 2
    assert client.role("rollout").run(world, timeout=60) == [(2, False, "0.7")] * 2
    with pytest.raises(kc.RankError, match="not in a link named 'weights'"):
        client.role("trainer").rank(1).run(lambda ctx: ctx.link("weights"), timeout=60)


def test_the_steps_of_two_clients_never_cross(group):
    def drive(first):
        with kc.connect() as client:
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
        send_signal("KILL", bystander)

    with kc.connect(output=kill_a_bystander) as client:
        trainers, bystander = identify(client, "trainer"), identify(client, "rollout")[0][0]
        with pytest.raises(kc.RankError):
            client.role("trainer").rank(0).run(wait_for_rollout, timeout=30)
        assert identify(client, "trainer") == trainers
    failure = failure_once_ready(group, "RankDied")
    assert (failure.role, failure.rank) == ("rollout", 0)


def test_the_example_outlives_a_rollout_pod_and_ends_with_equal_weights(group, client):
    def stop_halfway(step):
        if step == 5:
            send_signal("TERM", pod)
            wait_for(lambda: procfs.gone(pod), "the pod to stop")

    pod, trainers = first_process(client.role("rollout"), 1), identify(client, "trainer")
    example = runpy.run_path(str(EXAMPLE / "loop.py"))
    trained, served = example["loop"](client, steps=10, after_step=stop_halfway)
    failure = failure_once_ready(group, "PodDeleted")
    assert (failure.role, failure.rank) == ("rollout", None)
    assert served == trained == [trained[0]] * 2
    assert identify(client, "trainer") == trainers
    assert client.role("trainer").run(lambda ctx: ctx.state["steps"]) == [10, 10]
