"""No attempt of a job starts while the last may still run, and no stopped pod holds one up."""

from dataclasses import replace

import pytest

from kubecollective_operator.model.observation import (
    ConnectionState,
    Crash,
    ObservedContainer,
    ObservedNode,
)
from kubecollective_operator.plan.actions import DeleteCluster, RemovePod
from kubecollective_operator.plan.pod_removal import STUCK_SECONDS
from kubecollective_worker.contracts.protocol import LEASE_SECONDS, Step
from tests.unit.builders import JOB, LEASE, WARM
from tests.unit.world import World


def placed_on(head, *workers, role=JOB):
    world = World(role)
    world.reconcile()
    world.add_pod(None, node=head)
    for node in workers:
        world.add_pod("worker", node=node)
    assert world.settle().is_true("Ready")
    world.actions.clear()
    return world


def everything_vanishes(world):
    world.cluster, world.pods, world.coordinator = None, [], None


def head_is_deleted(world):
    world.change_pod(world.head, terminating=True)


def coordinator_restarts_as_a_pod_vanishes(world):
    world.remove_pod(world.workers[0])
    world.restart_coordinator()


def spec_changes_and_the_stop_is_not_confirmed(world):
    world.stuck_at = Step.STOPPING
    world.edit(JOB, image="other:2")
    world.settle().wait(30)


def spec_changes_while_a_pod_is_silent(world):
    world.coordinator.silent = {world.workers[0].uid}
    world.edit(JOB, image="other:2")


def suspended_out_of_contact_and_resumed(world):
    world.lose_contact()
    world.edit(JOB, suspend=True)
    world.settle().overrides.clear()
    world.edit(JOB)


def preempted_and_admitted_again(world):
    world.admit(False)
    world.settle().admit()


@pytest.mark.parametrize(
    "fault",
    [
        everything_vanishes,
        head_is_deleted,
        coordinator_restarts_as_a_pod_vanishes,
        spec_changes_and_the_stop_is_not_confirmed,
        spec_changes_while_a_pod_is_silent,
        suspended_out_of_contact_and_resumed,
        preempted_and_admitted_again,
    ],
)
def test_a_new_coordinator_starts_no_job_within_the_lease_of_a_pod_that_is_gone(fault):
    world = World.ready(JOB)
    fault(world)
    assert world.settle().reason() == "WaitingForLastAttempt"
    assert len(world.pods) == 3, "the new pods start meanwhile"
    assert world.wait(LEASE_SECONDS).epochs == [1]
    assert world.wait(LEASE - LEASE_SECONDS).is_true("Ready")


@pytest.mark.parametrize(
    ("role", "change"),
    [
        (WARM, everything_vanishes),
        (JOB, lambda world: world.edit(JOB, image="other:2")),
        (JOB, World.restart_coordinator),
        (JOB, lambda world: world.remove_pod(world.workers[0])),
    ],
    ids=["a warm group", "a confirmed stop", "the same pods", "the same coordinator"],
)
def test_the_operator_does_not_wait_where_there_is_no_need(role, change):
    world = World.ready(role)
    change(world)
    assert world.settle().is_true("Ready")
    assert len(world.epochs) == 2


@pytest.mark.parametrize("change", [head_is_deleted, lambda world: world.edit(JOB, image="b:2")])
def test_a_job_that_is_cut_off_whole_with_its_head_is_not_started_again_until_its_pods_go(change):
    world = placed_on("a", "a", "b")
    world.pods_stop = False
    world.lose_nodes("a", "b")
    world.lose_contact()
    assert world.settle().wait(3600).reason("Stalled") == "NodeLost"
    assert (world.actions, world.message().endswith("really off: a, b.")) == ([], True)
    change(world)
    assert world.settle().wait(3600).reason("Stalled") == "NodeLost"
    assert (world.actions_of(RemovePod), world.epochs) == ([], [1])
    world.pods, world.overrides = [], {}
    assert world.settle().wait(LEASE).is_true("Ready")


def test_such_a_job_can_still_be_deleted():
    world = placed_on("a", "a", "a")
    world.pods_stop = False
    world.lose_nodes("a")
    world.lose_contact()
    world.delete()
    assert world.settle().gone


def test_a_head_that_is_cut_off_with_part_of_a_job_gets_the_time_to_stop_that_part():
    world = placed_on("a", "a", "b")
    world.pods_stop = False
    world.lose_nodes("a")
    world.lose_contact()
    assert world.settle().wait(25).actions_of(DeleteCluster)
    assert not world.actions_of(RemovePod)
    world.now += 5
    world.reconcile()
    assert len(world.actions_of(RemovePod)) == 3


def test_a_pod_on_a_node_that_shuts_down_is_kept_while_its_job_saves():
    world = placed_on("head", "a", "b")
    saving = world.workers[0]
    world.overrides["nodes"] = {"a": ObservedNode(ready=False)}
    world.coordinator.draining = {saving.uid}
    world.tick()
    assert not world.settle().wait(100).actions_of(RemovePod)
    world.lose_nodes("a")
    assert world.settle().actions_of(RemovePod) == [RemovePod(saving)]


def test_a_pod_that_answers_on_a_node_that_is_not_ready_is_kept_when_another_falls_silent():
    world = placed_on("head", "a", "b", role=WARM)
    answers, silent = world.workers
    world.lose_nodes("a", "b")
    world.coordinator.silent.remove(answers.uid)
    world.tick()
    assert world.settle().actions_of(RemovePod) == [RemovePod(silent)]
    assert world.is_true("Ready")


@pytest.mark.parametrize("joined", [True, False])
def test_an_older_coordinator_tells_only_whether_all_pods_of_a_role_answer(joined):
    world = placed_on("head", "a", "b")
    report = world.coordinator.report()
    roles = (replace(report.roles[0], joined=joined, answering=""),)
    world.overrides["connection"] = ConnectionState(replace(report, roles=roles))
    world.overrides["nodes"] = {"a": ObservedNode(ready=False)}
    world.reconcile()
    assert len(world.actions_of(RemovePod)) == (0 if joined else 1)


def stop_containers(world, pod):
    ended = ObservedContainer("worker", crash=Crash("Completed", 0, time=world.now))
    world.change_pod(pod, containers=(ended,))


@pytest.mark.parametrize("role", [WARM, JOB], ids=["warm", "job"])
def test_a_pod_that_stays_terminating_is_replaced_only_once_its_containers_have_stopped(role):
    world = World.ready(role)
    world.pods_stop = False
    saving = (ObservedContainer("worker", running=True),)
    world.change_pod(world.workers[0], terminating=True, deleted=world.now, containers=saving)
    world.change_pod(world.head, containers=(ObservedContainer("ray-head", running=True),))
    world.coordinator.abandoned = (world.workers[0].uid,)
    assert not world.settle().wait(600).actions_of(RemovePod)
    assert f"Waiting for pod {world.workers[0].name}: it is terminating" in world.message()
    stop_containers(world, world.workers[0])
    assert not world.wait(STUCK_SECONDS - 1).actions_of(RemovePod)
    assert len(world.wait(1).actions_of(RemovePod)) == 1
    assert (world.status.phase, world.status.restarts) == ("Ready", 0)


@pytest.mark.parametrize("stop", [World.delete, lambda world: world.admit(False)])
def test_a_stuck_pod_holds_up_neither_a_deletion_nor_a_preemption(stop):
    world = World.ready(JOB, timeouts={"stopSeconds": 3600})
    world.pods_stop = False
    stop(world)
    stuck = world.settle().workers[0]
    world.change_pod(stuck, deleted=world.now)
    stop_containers(world, world.workers[0])
    assert [a.pod.uid for a in world.wait(STUCK_SECONDS).actions_of(RemovePod)] == [stuck.uid]
