"""Groups that have no pods for a while: suspended, idle, or in a queue."""

import pytest

from kubecollective_operator.plan.actions import CreateCluster, Plan
from kubecollective_worker.contracts.protocol import Step
from tests.unit.builders import JOB, LEASE, ROLLOUT, WARM
from tests.unit.world import World


def test_a_group_that_is_applied_suspended_creates_nothing_and_is_not_polled():
    world = World(suspend=True).settle().wait(86_400)
    assert (world.status.phase, world.actions) == ("Suspended", [])
    assert world.reconcile() == Plan(world.status)


def test_suspending_frees_the_pods_and_resuming_counts_no_restart_however_long_it_was():
    world = World.ready()
    world.edit(suspend=True)
    assert (world.settle().status.phase, world.pods) == ("Suspended", [])
    world.wait(86_400).edit()
    status = world.settle().status
    assert (status.phase, status.epoch, status.restarts) == ("Ready", 2, 0)
    assert not any(event.warning for event in world.events)


@pytest.mark.parametrize("steps", range(1, 6))
def test_a_group_can_be_resumed_at_any_step_of_its_suspension(steps):
    world = World.ready()
    world.edit(suspend=True)
    for _ in range(steps):
        world.reconcile()
        world.tick()
    world.edit()
    assert (world.settle().status.phase, world.status.restarts) == ("Ready", 0)


def test_an_idle_group_sleeps_until_a_client_wakes_it_and_one_wake_up_counts_once():
    world = World.ready(idleSuspendSeconds=60)
    for _ in range(2):
        world.wait(60).coordinator.go_idle()
        assert (world.settle().wait(3600).reason("Suspended"), world.pods) == ("Idle", [])
        world.wake()
        assert world.settle().is_true("Ready")


def test_a_wake_up_that_comes_while_the_ranks_are_still_stopping_is_not_lost():
    world = World.ready(idleSuspendSeconds=60)
    world.stuck_at = Step.STOPPING
    world.coordinator.go_idle()
    world.settle().wake()
    world.wait(2).stuck_at = None
    assert world.settle().is_true("Ready")


def test_a_client_cannot_wake_a_group_whose_spec_suspends_it():
    world = World(suspend=True, idleSuspendSeconds=60).settle()
    world.wake()
    assert world.settle().status.phase == "Suspended"


def queued(*roles):
    world = World(*roles)
    world.queue = "gpus"
    return world.settle()


def test_no_deadline_runs_in_a_queue_and_each_starts_at_admission():
    world = queued().wait(86_400)
    assert (world.reason("Reconciling"), world.reason("Admitted")) == ("Queued", "Queued")
    world.kuberay_works = False
    world.admit()
    assert world.settle().wait(899).is_true("Reconciling")
    assert world.wait(1).is_true("Stalled")


def test_a_preempted_job_goes_back_into_its_queue_and_counts_no_restart():
    world = queued(JOB)
    world.admit()
    world.settle().admit(False)
    assert (world.settle().reason(), world.has_disruption_budget) == ("Queued", False)
    world.admit()
    status = world.settle().wait(LEASE).status
    assert (status.phase, status.restarts, status.last_failure) == ("Ready", 0, None)
    assert len(world.actions_of(CreateCluster)) == 1


def test_an_admitted_group_that_grows_is_queued_again():
    world = queued(WARM, ROLLOUT)
    world.admit()
    world.settle().edit(WARM, ROLLOUT | {"replicas": 3})
    assert (world.settle().reason(), world.cluster.replicas["rollout"]) == ("Queued", 3)
