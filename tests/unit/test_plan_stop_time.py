"""A job's stop time reaches the coordinator, and nothing kills its pods before that has passed."""

import pytest

from kubecollective_operator.manifests.raycluster import ray_cluster
from kubecollective_operator.model import names
from kubecollective_operator.model.observation import ConnectionState
from kubecollective_operator.plan.actions import DeleteCluster, RemovePod
from kubecollective_worker.contracts.protocol import Step
from tests.unit import builders
from tests.unit.builders import JOB, WARM
from tests.unit.world import World

STOP = {"timeouts": {"stopSeconds": 300}}


def grace(seconds):
    return {"template": {"spec": {"terminationGracePeriodSeconds": seconds}}}


#: The role and the spec's other fields; then the stop time, the pod's grace period and the head's.
CASES = {
    "nothing is set": (JOB, {}, None, 30, 30),
    "stopSeconds": (JOB, STOP, 300, 305, 305),
    "a short stopSeconds": (JOB, {"timeouts": {"stopSeconds": 3}}, 3, 30, 30),
    "the template's grace": (JOB | grace(90), {}, 90, 90, 95),
    "no grace at all": (JOB | grace(0), {}, 0, 0, 30),
    "stopSeconds over a shorter grace": (JOB | grace(90), STOP, 300, 305, 305),
    "stopSeconds within a longer grace": (JOB | grace(900), STOP, 300, 900, 305),
    "a head with a short grace": (JOB, STOP | {"head": grace(1)}, 300, 305, 305),
    "a warm role": (WARM | grace(90), STOP, None, 90, 30),
}


@pytest.mark.parametrize(("role", "fields", "stop", "worker", "head"), CASES.values(), ids=CASES)
def test_the_stop_time_is_sent_and_the_grace_periods_cover_it(role, fields, stop, worker, head):
    world = World.ready(role, **fields)
    assert world.coordinator.state.desired.roles[0].stop_seconds == stop
    spec = ray_cluster(world.group, builders.SETTINGS, builders.SECRET)["spec"]
    pods = (spec["workerGroupSpecs"][0], spec["headGroupSpec"])
    periods = [pod["template"]["spec"]["terminationGracePeriodSeconds"] for pod in pods]
    assert periods == [worker, head]


STOPS = {
    "deletion": lambda world: world.delete(),
    "suspension": lambda world: world.edit(JOB | grace(300), suspend=True),
    "a new spec that has no stop time": lambda world: world.edit(WARM),
}


@pytest.mark.parametrize("stop", STOPS.values(), ids=STOPS)
def test_a_job_that_is_saving_keeps_its_pods_for_its_stop_time_and_no_longer(stop):
    world = World.ready(JOB | grace(300))
    world.stuck_at, world.pods_stop = Step.STOPPING, False
    stop(world)
    world.settle().wait(305)
    assert not world.actions_of(DeleteCluster | RemovePod)
    assert world.wait(15).actions_of(DeleteCluster)
    assert not world.actions_of(RemovePod)
    assert len(world.wait(10).actions_of(RemovePod)) == 3


def test_pods_that_stop_without_their_coordinator_get_the_stop_time_too():
    world = World.ready(JOB, **STOP)
    world.pods_stop = False
    world.overrides["connection"] = ConnectionState(error="it timed out", error_since=world.now)
    world.delete()
    assert not world.settle().wait(305).actions_of(RemovePod)
    assert world.wait(25).gone


def test_a_job_that_was_deleted_while_the_operator_was_down_still_gets_its_stop_time():
    world = World.ready(JOB, **STOP)
    world.stuck_at, world.pods_stop = Step.STOPPING, False
    world.delete()
    assert not world.wait(1000).wait(305).actions_of(DeleteCluster | RemovePod)
    assert world.coordinator.state.desired.stop
    assert world.wait(25).gone


def test_a_job_that_has_saved_is_not_waited_for():
    world = World.ready(JOB, **STOP)
    world.delete()
    assert world.settle().gone


def test_a_new_stop_time_reaches_a_running_job_and_replaces_nothing():
    world = World.ready(JOB)
    world.edit(JOB, **STOP)
    (action,) = world.settle().actions
    assert (action.desired.roles[0].stop_seconds, world.epochs) == (300, [1])
    assert world.status.spec_hash == names.spec_hash(builders.spec(JOB))
