"""The operator destroys nothing only because it cannot reach, or understand, a coordinator."""

import json
from dataclasses import asdict, replace

import pytest

from kubecollective_operator.model.observation import (
    ConnectionState,
    Crash,
    ObservedContainer,
    ObservedNode,
)
from kubecollective_operator.observe.coordinators import parse_report
from kubecollective_operator.plan.actions import DeleteCluster, RemovePod
from kubecollective_operator.plan.contact import UNREACHABLE_HEAD_SECONDS
from tests.unit.builders import JOB, WARM
from tests.unit.world import World


def unready(world, pod, container, seconds_ago=0, **fields):
    found = ObservedContainer(container, running=True, unready=True, **fields)
    world.change_pod(pod, containers=(found,), unready_since=world.now - seconds_ago)


def ray_ends_in_a_worker(world, seconds_ago=0, index=0):
    crash = Crash("Error", 1, time=world.now + 1 - seconds_ago)
    unready(world, world.workers[index], "worker", seconds_ago, crash=crash)


def ray_ends_in_every_worker(world, seconds_ago=0):
    for index in range(len(world.workers)):
        ray_ends_in_a_worker(world, seconds_ago, index)


@pytest.mark.parametrize("role", [WARM, JOB], ids=["warm", "job"])
def test_a_group_that_only_the_operator_cannot_reach_is_left_alone_for_ever(role):
    world = World.ready(role)
    before = world.status
    world.lose_contact()
    assert world.settle().reason() == "CoordinatorUnreachable"
    assert f"lost contact with the head pod {world.head.name}" in world.message()
    assert world.wait(86_400).reason("Stalled") == "CoordinatorUnreachable"
    world.overrides.clear()
    status = world.settle().status
    assert (status.phase, status.restarts, status.last_failure) == ("Ready", 0, None)
    assert (world.actions, world.epochs, status.workers) == ([], [1], before.workers)
    assert [event.reason for event in world.events] == [
        "CoordinatorUnreachable",
        "Stalled",
        "Ready",
    ]


CONFIRMATIONS = {
    "container coordinator": lambda world: unready(world, world.head, "coordinator"),
    "container ray-head": lambda world: unready(world, world.head, "ray-head"),
    "Ray has ended in pod": ray_ends_in_every_worker,
}


@pytest.mark.parametrize("words", CONFIRMATIONS)
def test_a_silent_head_is_replaced_once_a_kubelet_reports_a_fault_too(words):
    world = World.ready()
    world.lose_contact()
    CONFIRMATIONS[words](world)
    assert not world.wait(UNREACHABLE_HEAD_SECONDS).actions
    world.now += 1
    world.reconcile()
    failure = world.status.last_failure
    assert (len(world.actions_of(DeleteCluster)), world.status.restarts) == (1, 1)
    assert (failure.reason, failure.rank) == ("HeadLost", None)
    assert words in failure.message


NO_CONFIRMATIONS = {
    "a sidecar is not ready": lambda world: unready(world, world.head, "proxy", 500),
    "the probe has only just failed": lambda world: unready(world, world.head, "coordinator"),
    "the workers' containers are restarting": ray_ends_in_every_worker,
    "the workers were down before": lambda world: ray_ends_in_every_worker(world, 5000),
    "one worker keeps crashing": lambda world: ray_ends_in_a_worker(world, 500),
}


@pytest.mark.parametrize("fault", NO_CONFIRMATIONS.values(), ids=NO_CONFIRMATIONS)
def test_a_brief_or_unrelated_fault_does_not_confirm_a_silence(fault):
    world = World.ready()
    world.lose_contact()
    fault(world.wait(1000))
    assert not world.wait(5).actions


def test_a_coordinator_that_is_slow_to_start_is_not_called_unreachable():
    world = World()
    world.reconcile()
    world.tick()
    world.lose_contact()
    unready(world, world.head, "coordinator")
    assert world.wait(600).message().endswith("its container coordinator is not ready yet.")
    assert not world.actions_of(DeleteCluster)


def test_a_failing_probe_alone_destroys_nothing():
    world = World.ready()
    unready(world, world.head, "coordinator")
    assert (world.wait(1000).actions, world.status.phase) == ([], "Ready")


def test_pods_that_answer_are_kept_though_their_nodes_are_not_ready():
    world = World.ready(JOB)
    world.overrides["nodes"] = {pod.node: ObservedNode(ready=False) for pod in world.pods}
    assert (world.wait(1000).actions, world.status.phase) == ([], "Ready")


def test_a_silent_head_on_a_node_that_is_not_ready_is_replaced_at_once():
    world = World.ready()
    world.lose_nodes(world.head.node)
    world.lose_contact()
    world.reconcile()
    assert world.status.last_failure.reason == "NodeLost"
    assert world.actions_of(DeleteCluster) and world.actions_of(RemovePod)


def test_a_step_of_a_newer_coordinator_is_reported_and_changes_nothing():
    world = World.ready(JOB)
    sent = asdict(world.coordinator.report())
    sent["roles"][0].update(step="Snapshotting", added=1)
    sent["links"] = [{"name": "a", "step": "Resizing"}]
    report = parse_report(json.dumps(sent).encode())
    world.overrides["connection"] = ConnectionState(replace(report, charged=1))
    assert world.settle().wait(86_400).reason() == "UnknownStep"
    assert (world.status.restarts, world.has_disruption_budget) == (1, True)
    assert not world.actions_of(DeleteCluster | RemovePod)
    world.overrides.clear()
    assert (world.settle().status.phase, world.epochs) == ("Ready", [1])
