"""The operator's plan for roles with spares, elastic roles, and avoided nodes."""

from dataclasses import replace

import pytest

from kubecollective_operator.manifests.raycluster import avoidance_patch, ray_cluster
from kubecollective_operator.model.observation import Cause, ConnectionState
from kubecollective_operator.plan import actions, plan
from tests.unit import builders
from tests.unit.builders import JOB, LEASE, WARM
from tests.unit.world import World

SPARED, ELASTIC = JOB | {"spares": 1}, JOB | {"replicas": 3, "minReplicas": 2}
NO_ROOM = Cause("Unschedulable", "0/2 nodes are available")
AVOIDING = {"recovery": {"avoidNodeAfterFailures": 2}}


def members(world):
    return [pod.name for pod in world.status.workers[0].pods]


def spares(world):
    return [spare.name for spare in world.status.workers[0].spares if spare.ready]


def named(world, name):
    return next(pod for pod in world.pods if pod.name == name)


def lose_without_room(world, name):
    world.remove_pod(named(world, name))
    world.add_pod("worker", node="", unschedulable=NO_ROOM)
    return world.settle()


def find_room(world):
    for pod in [pod for pod in world.pods if pod.unschedulable]:
        world.change_pod(pod, node="node0", unschedulable=None)
    return world.settle()


@pytest.mark.parametrize("role", [JOB, WARM])
def test_the_status_follows_a_spare_into_the_world_and_does_not_wait_for_the_next(role):
    world = World.ready(role | {"spares": 1})
    (first, second), (spare,) = members(world), spares(world)
    lose_without_room(world, first)
    assert (world.status.phase, members(world), spares(world)) == ("Ready", [spare, second], [])
    assert "Unschedulable" not in [event.reason for event in world.events]
    assert len(spares(find_room(world))) == 1 and world.status.world_size == 4


def test_spares_come_and_go_with_no_restart_and_only_they_are_deleted():
    world = World.ready(JOB)
    before = members(world)
    for count in (2, 1, 0):
        world.edit(JOB | {"spares": count})
        assert len(world.settle().workers) == 2 + count
    assert (members(world), world.epochs) == (before, [1])
    assert {status.phase for status in world.statuses} == {"Ready"}


@pytest.mark.parametrize("fields", [{}, AVOIDING], ids=["spares", "avoidance"])
def test_pods_from_a_release_that_cannot_choose_members_are_replaced_for_it(fields):
    world = World.ready(JOB)
    world.cluster = old = replace(world.cluster, can_choose_members=False)
    assert world.settle().cluster == old
    world.edit(JOB if fields else SPARED, **fields)
    assert world.settle().wait(LEASE).cluster.uid != old.uid and world.status.phase == "Ready"


def test_a_spare_on_a_dead_node_is_replaced_unless_it_answers():
    world = World.ready(SPARED)
    spare = named(world, *spares(world))
    world.change_pod(spare, node="gone")
    world.lose_nodes("gone")
    silent, world.coordinator.silent = world.coordinator.silent, set()
    assert not world.settle().actions_of(actions.RemovePod)
    world.coordinator.silent = silent
    assert [each.pod.name for each in world.settle().actions_of(actions.RemovePod)] == [spare.name]
    assert len(spares(world)) == 1 and world.epochs == [1]


def test_an_elastic_role_says_why_it_waits_and_why_it_is_small():
    world = World.ready(ELASTIC)
    lose_without_room(world, members(world)[0])
    assert (world.reason(), world.status.world_size) == ("WaitingToShrink", 6)
    assert "has 2 of its 3 pods, and waits up to 30 s" in world.message()
    assert (world.wait(30).status.phase, world.status.world_size) == ("Ready", 4)
    assert "runs on 2 of its 3 pods" in world.message() and NO_ROOM.message in world.message()
    assert plan(world.observe()).requeue_after
    lose_without_room(world, members(world)[0])
    assert world.wait(100).reason() == "BelowMinReplicas" and NO_ROOM.message in world.message()
    assert (find_room(world).status.phase, world.status.world_size) == ("Ready", 6)
    assert world.status.restarts == 0 and not plan(world.observe()).requeue_after


@pytest.mark.parametrize("scaled", [True, False], ids=["kubectl scale", "an edit"])
def test_an_elastic_job_is_resized_in_place_and_loses_only_pods_without_ranks(scaled):
    world = World.ready(ELASTIC | {"spares": 1})
    cluster, before = world.cluster.uid, members(world)
    for size in (5, 2):
        role = ELASTIC | {"spares": 1}
        world.edit(role, replicas=size) if scaled else world.edit(role | {"replicas": size})
        world.settle().wait(60)
        assert (world.status.world_size, len(world.workers)) == (2 * size, size + 1)
    assert (world.cluster.uid, members(world)) == (cluster, before[:2])
    assert (world.status.last_failure, world.group.spec.replicas) == (None, None)


def test_in_a_queue_a_new_size_is_a_new_workload():
    world = World.ready(ELASTIC)
    world.queue, world.cluster = "team", replace(world.cluster, queue="team")
    world.edit(ELASTIC | {"replicas": 4})
    assert (world.settle().reason(), world.cluster.replicas) == ("Queued", {"worker": 4})


def test_the_disruption_budget_follows_the_number_of_pods():
    world = World.ready(SPARED)
    for kept, expected in ((4, []), (3, [False, True])):
        planned = plan(replace(world.observe(), budget_pods=kept)).actions
        assert [each.present for each in planned] == expected


@pytest.mark.parametrize("role", [ELASTIC, JOB])
@pytest.mark.parametrize("later", [0, 12])
def test_a_job_that_could_run_on_beside_its_head_is_not_started_a_second_time(role, later):
    world = World.ready(role, timeouts={"teardownSeconds": 5})
    world.pods_stop = False
    for pod, node in zip((world.head, *world.workers[:2]), "abb", strict=True):
        world.change_pod(pod, node=node)
    world.lose_contact()
    if later:
        world.lose_nodes("a")
        world.settle().wait(later)
    world.lose_nodes("a", "b")
    assert world.wait(600).reason() == "NodeLost" and world.epochs == [1]


def test_a_spare_that_its_node_keeps_refusing_does_not_hold_up_the_start():
    world = World(SPARED)
    world.overrides["connection"] = ConnectionState()
    for _ in range(3):
        world.settle().remove_pod(world.workers[-1])
        world.reconcile()
    world.overrides = {}
    assert (world.settle().status.phase, world.status.lease_expiry_time) == ("Ready", None)


def test_a_role_is_scaled_down_without_a_coordinator_but_not_before_all_its_pods_show():
    world = World(ELASTIC | {"replicas": 5})
    world.overrides["connection"] = ConnectionState()
    world.settle().remove_pod(world.workers[-1])
    world.edit(ELASTIC)
    world.reconcile()
    assert not world.actions_of(actions.ResizeRole)
    assert len(world.settle().workers) == 3


def test_a_retired_pod_is_deleted_with_its_grace_period():
    world = World.ready(SPARED)
    world.coordinator.retired = {(slow := named(world, *spares(world))).uid}
    assert [each.pod for each in world.settle().actions_of(actions.DeletePod)] == [slow]


def test_an_avoided_node_is_left_and_outlasts_the_head_until_the_field_is_removed():
    world = World.ready(JOB, **AVOIDING)
    world.coordinator.avoided_nodes = ("node1", "not a name")
    world.settle()
    assert {pod.node for pod in world.workers} == {"node0"}
    world.remove_pod(world.head)
    assert world.settle().wait(LEASE).status.avoided_nodes == ["node1"]
    world.edit(JOB)
    assert (world.settle().status.avoided_nodes, world.cluster.avoided_nodes) == (None, ())


def test_avoiding_a_node_narrows_each_of_the_users_terms():
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    terms = [{"matchExpressions": [{"key": key, "operator": "Exists"}]} for key in "ab"]
    affinity = {"nodeAffinity": {required: {"nodeSelectorTerms": terms}}, "podAffinity": {}}
    group = builders.group({"template": {"spec": {"affinity": affinity}}})
    others = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in "xy"]
    narrowed = [term | {"matchFields": others} for term in terms]
    expected = affinity | {"nodeAffinity": {required: {"nodeSelectorTerms": narrowed}}}
    assert avoidance_patch(group, ["x", "y"])[-1]["value"] == expected
    assert avoidance_patch(group, [])[-1]["value"] == affinity
    status = group.status.model_copy(update={"avoided_nodes": ["x", "y"]})
    made = ray_cluster(group.model_copy(update={"status": status}), builders.SETTINGS, "s")
    assert made["spec"]["workerGroupSpecs"][0]["template"]["spec"]["affinity"] == expected
