"""Teardown: after deletion, for a new spec, and when a job has finished."""

import pytest

from kubecollective_operator.model.observation import ConnectionState, ObservedNode
from kubecollective_operator.plan.actions import (
    CreateCluster,
    DeleteCluster,
    RemoveFinalizer,
    RemovePod,
    SendDesiredState,
)
from kubecollective_worker.contracts.protocol import Step
from tests.unit.builders import JOB, WARM
from tests.unit.world import World


def test_deletion_stops_the_ranks_then_the_cluster_and_waits_for_the_pods():
    world = World.ready()
    world.delete()
    world.settle()
    assert [type(action) for action in world.actions] == [
        SendDesiredState,
        DeleteCluster,
        RemoveFinalizer,
    ]
    assert world.actions[0].desired.stop
    assert [event.reason for event in world.events] == [
        "Deleted",
        "DestroyingCommunicators",
        "RemovingCluster",
        "StoppingPods",
        "TornDown",
    ]
    assert not any(event.warning for event in world.events)
    assert (world.gone, world.pods) == (True, [])


@pytest.mark.parametrize("steps", range(8))
def test_a_group_can_be_deleted_at_any_step_of_its_start(steps):
    world = World()
    for _ in range(steps):
        world.reconcile()
        world.tick()
    world.delete()
    world.settle()
    assert (world.gone, world.cluster, world.pods) == (True, None, [])


@pytest.mark.parametrize("seconds", [1, 2, 5, 30, 100])
def test_deletion_ends_by_its_deadline_though_ranks_and_pods_never_stop(seconds):
    world = World.ready(timeouts={"teardownSeconds": seconds})
    world.stuck_at, world.pods_stop = Step.STOPPING, False
    world.delete()
    start = world.now
    while not world.settle().gone:
        world.now += world.reconcile().requeue_after
        assert world.now - start < seconds
    assert world.now - start >= seconds - 1
    kinds = [type(action) for action in world.actions]
    assert kinds.index(DeleteCluster) < kinds.index(RemovePod)


def test_deletion_does_not_wait_for_a_coordinator_that_is_gone():
    world = World.ready()
    world.overrides["connection"] = ConnectionState(
        error="connection refused", error_since=world.now
    )
    world.delete()
    assert world.settle().gone


def test_deletion_does_not_wait_for_pods_on_a_dead_node():
    world = World.ready()
    world.pods_stop = False
    dead = world.workers[0].node
    world.overrides["nodes"] = {dead: ObservedNode(ready=False)}
    world.delete()
    world.settle()
    assert {action.pod.node for action in world.actions_of(RemovePod)} == {dead}
    assert world.reason("TornDown") == "StoppingPods"
    assert not world.gone


NEW_SPECS = {
    "another image": (WARM, {"image": "other:2"}),
    "another backend": (WARM, {"backend": "ray"}),
    "more ranks in a pod": (WARM | {"ranksPerPod": 4}, {}),
    "a command": (JOB, {}),
    "a variable": (WARM, {"env": [{"name": "A", "value": "b"}]}),
}


@pytest.mark.parametrize(("role", "fields"), NEW_SPECS.values(), ids=NEW_SPECS)
def test_a_new_spec_replaces_the_group_whole_and_never_mixes_pods(role, fields):
    world = World.ready()
    world.fail_rank()
    old = {pod.uid for pod in world.settle().pods}
    world.pods_stop = False
    world.edit(role, **fields)
    assert (world.settle().reason(), world.actions_of(CreateCluster)) == ("SpecChanged", [])
    world.pods_stop = True
    status = world.settle().status
    assert not old & {pod.uid for pod in world.pods}
    assert (status.phase, status.observed_generation) == ("Ready", 2)
    assert (status.epoch, status.restarts, status.last_failure) == (3, 0, None)


IN_PLACE_EDITS = {
    "maxRestarts": ({"recovery": {"maxRestarts": 9}}, "charge_limit", 9),
    "the fatal codes": ({"recovery": {"failOnExitCodes": [2]}}, "fail_on_exit_codes", (2,)),
    "the hang timeout": ({"recovery": {"hangTimeoutSeconds": 5}}, "hang_seconds", 5),
    "the rendezvous timeout": ({"timeouts": {"rendezvousSeconds": 7}}, "rendezvous_seconds", 7),
}


@pytest.mark.parametrize(("fields", "name", "value"), IN_PLACE_EDITS.values(), ids=IN_PLACE_EDITS)
def test_an_edit_of_recovery_or_timeouts_reaches_the_coordinator_and_restarts_nothing(
    fields, name, value
):
    world = World.ready()
    world.edit(**fields)
    (action,) = world.settle().actions
    assert getattr(action.desired, name) == value
    assert (world.status.observed_generation, world.epochs, world.events) == (2, [1], [])


def test_a_spec_that_is_changed_back_during_the_teardown_still_starts_afresh():
    world = World.ready()
    world.edit(image="other:2")
    world.reconcile()
    world.edit()
    assert (world.settle().status.phase, world.epochs) == ("Ready", [1, 2])


def test_a_cluster_with_another_token_is_replaced():
    world = World.ready()
    world.overrides["secret"] = "from-a-new-key"
    assert world.settle().is_true("Ready")
    assert (world.cluster.secret, world.status.restarts) == ("from-a-new-key", 0)


def test_a_job_that_succeeds_frees_its_pods_and_never_runs_again():
    world = World.ready(JOB)
    world.finish_job()
    world.settle().wait(86_400)
    assert (world.status.phase, world.pods, world.epochs) == ("Succeeded", [], [1])
    assert world.is_true("TornDown")


def test_a_finished_job_keeps_its_pods_as_long_as_asked_but_loses_its_disruption_budget():
    world = World.ready(JOB, releaseAfterFinishedSeconds=60)
    assert world.has_disruption_budget
    world.finish_job()
    assert world.reconcile().requeue_after == 60
    assert not world.has_disruption_budget
    assert world.wait(59).pods
    assert not world.wait(1).pods


def test_a_group_succeeds_when_all_its_jobs_have_whatever_its_warm_roles_do():
    world = World.ready(JOB | {"role": "a"}, JOB | {"role": "b"}, {"role": "warm"})
    world.finish_job("a")
    assert world.settle().status.phase == "Ready"
    world.finish_job("b")
    assert world.settle().status.phase == "Succeeded"


@pytest.mark.parametrize("release", [0, 600], ids=["pods gone", "pods kept"])
def test_a_finished_job_runs_again_for_a_new_image_but_not_for_an_edit_of_recovery(release):
    world = World.ready(JOB, releaseAfterFinishedSeconds=release)
    world.finish_job()
    world.settle().edit(JOB, releaseAfterFinishedSeconds=release, recovery={"maxRestarts": 9})
    assert world.settle().status.phase == "Succeeded"
    world.edit(JOB, image="other:2")
    assert (world.settle().status.phase, world.status.completion_time) == ("Ready", None)
