"""Roles and links, on the example of a trainer that sends its weights to rollout ranks."""

import runpy
from concurrent.futures import ThreadPoolExecutor

import pytest

import kubecollective as kc
from hack.waiting import wait_for
from kubecollective_worker.host import procfs
from tests import weights_calls
from tests.link_calls import EXAMPLE, SPEC, broadcaster, identify
from tests.local_groups import first_process, send_signal


@pytest.fixture(scope="module")
def group():
    spec = SPEC | {"recovery": {"standby": False, "maxRestarts": 10}}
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


def messenger():
    """For `together`: trainer rank 0 sends a value to rollout rank 0. Neither need wait."""

    def send(ctx, value, wait=True):
        import torch

        if ctx.rank == 0:
            link = ctx.link("weights")
            ctx.state["send"] = torch.distributed.isend(
                torch.tensor([value]), group=link, group_dst=1
            )
            if wait:
                ctx.state["send"].wait()

    def receive(ctx, *_):
        import torch

        value = torch.tensor([-1])
        if ctx.rank == 0:
            torch.distributed.recv(value, group=ctx.link("weights"), group_src=0)
        return value.item()

    return {"trainer": send, "rollout": receive}


@pytest.mark.parametrize("together", [True, False])
def test_a_send_that_is_left_on_a_link_fails_its_call_and_reaches_no_later_one(client, together):
    def leave_a_send():
        if together:
            client.together(messenger() | {"rollout": lambda *_: None}, 111, False, timeout=60)
        client.role("trainer").run(messenger()["trainer"], 111, False, timeout=60)

    trainers = identify(client, "trainer")
    words = "did not all pair" if together else "rank 0 of role trainer returned before"
    with pytest.raises(kc.RankError, match=f"{words}.*\nThe link forms again"):
        leave_a_send()
    assert client.together(messenger(), 222, timeout=60)["rollout"] == [222, -1]
    assert identify(client, "trainer") == trainers


def test_a_collective_that_is_left_on_a_link_fails_its_call(client):
    def begin(ctx):
        import torch

        link = ctx.link("weights")
        ctx.state["work"] = torch.distributed.all_reduce(torch.ones(1), group=link, async_op=True)

    with pytest.raises(kc.RankError, match="before its operation on the link 'weights' had ended"):
        client.role("rollout").run(begin, timeout=60)
    assert client.together(broadcaster(), 2, timeout=60)["rollout"] == [2, 2]


def test_separate_calls_of_two_roles_may_pair_on_a_link(client):
    for sides, expected in ((messenger(), [7, -1]), (broadcaster(), [7, 7])):
        sending = client.role("trainer").submit(sides["trainer"], 7, timeout=60)
        assert client.role("rollout").run(sides["rollout"], 7, timeout=60) == expected
        sending.result()
        assert client.together(sides, 7, timeout=60)["rollout"] == expected


def test_an_old_threads_send_on_a_link_gives_a_later_call_no_value(client):
    def leave_thread(ctx, send):
        import threading

        go = threading.Event()
        ctx.state["go"] = go
        threading.Thread(target=lambda: go.wait() and send(ctx, 111), daemon=True).start()

    client.role("trainer").run(leave_thread, messenger()["trainer"], timeout=60)
    with pytest.raises(kc.RankError, match="did not all pair"):
        client.together(messenger() | {"trainer": lambda ctx: ctx.state["go"].set()}, timeout=60)
    assert client.together(messenger(), 222, timeout=60)["rollout"] == [222, -1]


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


def test_fsdp_is_gathered_to_rank_0_and_outlives_a_receiver(client):
    version = weights_calls.share(client, "weights", 1, gather=True)
    assert weights_calls.served(client, 1) == (version, True, True)
    trainers = identify(client, "trainer")
    weights_calls.kill_in_update(client, "rollout", 0, "weights", 2, gather=True)
    assert weights_calls.share(client, "weights", 3, gather=True) == version + 2
    assert weights_calls.served(client, 3) == (version + 2, True, True)
    assert identify(client, "trainer") == trainers


@pytest.mark.parametrize("broadcast", [False, True])
def test_a_receiver_that_dies_inside_a_message_costs_the_trainer_nothing(client, broadcast):
    trainers = identify(client, "trainer")
    weights_calls.kill_in_message(client, "weights", broadcast)
    assert identify(client, "trainer") == trainers
    assert client.together(broadcaster(), 2, timeout=120)["rollout"] == [2, 2]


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
