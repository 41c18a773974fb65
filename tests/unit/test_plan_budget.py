"""What spends a restart, what gives the budget back, and a job's deadline."""

from dataclasses import replace

import pytest

from kubecollective_operator.model.observation import (
    ConnectionState,
    Crash,
    ObservedContainer,
    StorageEviction,
)
from kubecollective_operator.plan.actions import DeleteCluster
from kubecollective_operator.plan.head_failures import RAY_START_SECONDS
from kubecollective_worker.contracts.protocol import Step
from tests.unit.builders import JOB, LEASE, WARM
from tests.unit.world import World

FULL = 'Usage of EmptyDir volume "scratch" exceeds the limit "1Mi".'
NO_RESTARTS = {"recovery": {"maxRestarts": 0}}


def test_a_job_that_runs_long_enough_between_failures_never_uses_up_its_restarts():
    world = World.ready(JOB, recovery={"maxRestarts": 1, "resetRestartsAfterSeconds": 3600})
    for _ in range(5):
        world.fail_rank()
        assert world.settle().reconcile().requeue_after == 3600
        assert world.wait(3599).status.restarts == 1
        assert world.wait(1).status.restarts == 0
    world.fail_rank()
    world.settle().wait(3500).fail_rank()
    assert world.settle().reason() == "RestartsExhausted"


def ray_ends(world, after):
    crash = Crash("Error", 1, "timed out waiting for the raylet", world.now, after)
    world.change_pod(world.head, containers=(ObservedContainer("ray-head", crash=crash),))


def head_stays_silent(world):
    starting = (ObservedContainer("coordinator", running=True, unready=True),)
    world.change_pod(world.head, containers=starting, unready_since=world.now)
    world.lose_contact()
    world.now += 100
    world.reconcile()
    world.overrides.clear()


SLOW_STARTS = {
    "HeadCrashed": lambda world: ray_ends(world, after=RAY_START_SECONDS),
    "CoordinatorRestarted": World.restart_coordinator,
    "HeadLost": head_stays_silent,
}


def before_any_rank(world):
    """Bring a head up, and let its coordinator answer."""
    world.reconcile()
    world.add_pod(None)
    world.reconcile()
    assert world.status.coordinator.pod
    return world


@pytest.mark.parametrize("reason", SLOW_STARTS)
def test_a_head_that_is_slow_to_start_spends_nothing_until_a_rank_has_run(reason):
    world = before_any_rank(World(JOB, **NO_RESTARTS))
    SLOW_STARTS[reason](world)
    status = world.settle().wait(LEASE).status
    assert (status.phase, status.restarts, status.last_failure.reason) == ("Ready", 0, reason)
    SLOW_STARTS[reason](world)
    assert world.settle().reason() == "RestartsExhausted"


def test_a_head_that_crashes_at_once_is_not_slow_and_spends_a_restart():
    world = before_any_rank(World(JOB, **NO_RESTARTS))
    ray_ends(world, after=3)
    assert world.settle().reason() == "RestartsExhausted"


def evict(world, *pods):
    evictions = {pod.name: StorageEviction("Evicted", FULL, pod) for pod in pods}
    world.overrides["disruptions"] = world.overrides.get("disruptions", {}) | evictions
    for pod in pods:
        if pod in world.pods:
            world.change_pod(pod, terminating=True)


@pytest.mark.parametrize("role", [WARM, JOB], ids=["warm", "job"])
@pytest.mark.parametrize("first", ["the kubelet", "the coordinator"])
def test_pods_that_exceed_their_own_storage_spend_one_restart_whoever_reports_first(role, first):
    world = World.ready(role, recovery={"maxRestarts": 2})
    for restarts, phase in [(1, "Ready"), (2, "Ready"), (2, "Failed")]:
        pods = world.wait(60).workers
        if first == "the coordinator":
            world.fail_rank(reason="PodDeleted", rank=None, pod=pods[0].name, counted=False)
            world.reconcile()
        evict(world, *pods)
        assert (world.settle().wait(30).status.restarts, world.status.phase) == (restarts, phase)
    failure = world.status.last_failure
    assert (failure.reason, failure.pod, failure.rank) == ("Evicted", pods[0].name, None)
    assert FULL in world.message("Stalled")


def test_an_eviction_that_the_coordinator_has_counted_is_not_counted_again():
    world = World.ready(JOB)
    pod = world.workers[0]
    world.fail_rank(reason="PodLost", rank=None, pod=pod.name)
    evict(world, pod)
    status = world.settle().wait(60).status
    assert (status.restarts, status.last_failure.reason) == (1, "Evicted")


def test_a_pod_that_fills_its_storage_before_it_joins_spends_a_restart_each_time():
    world = World.ready(JOB, recovery={"maxRestarts": 2})
    world.kuberay_works = False
    world.remove_pod(world.workers[0])
    for restarts in (1, 2, 2):
        world.settle().wait(5).add_pod("worker", node="")
        world.now += 10
        evict(world, world.workers[-1])
        assert world.settle().status.restarts == restarts
    assert (world.status.phase, world.status.last_failure.reason) == ("Failed", "Evicted")


@pytest.mark.parametrize("lag", [0, 0.5, 5])
def test_each_eviction_counts_though_the_pod_was_made_before_the_last_one_was_counted(lag):
    world = World(JOB | {"replicas": 1}, recovery={"maxRestarts": 3})
    world.kuberay_works = False
    world.reconcile()
    world.add_pod(None)
    world.add_pod("worker", node="")
    for restarts in (1, 2, 3, 3):
        evict(world, *world.settle().wait(60).workers)
        world.add_pod("worker", node="")
        assert world.wait(lag).wait(1).status.restarts == restarts
    assert world.status.phase == "Failed"


def test_pods_that_are_evicted_together_as_they_start_spend_one_restart():
    world = World(JOB)
    world.kuberay_works = False
    world.reconcile()
    world.add_pod(None)
    for _ in range(2):
        world.add_pod("worker", node="")
    evict(world, *world.wait(2).workers)
    assert world.settle().wait(60).status.restarts == 1


@pytest.mark.parametrize("answered", [True, False])
def test_a_head_that_exceeds_its_own_storage_spends_a_restart(answered):
    world = World()
    world.reconcile()
    world.tick()
    evict(world, world.settle().head if answered else world.head)
    status = world.settle().status
    assert (status.phase, status.restarts, status.last_failure.reason) == ("Ready", 1, "Evicted")


def test_an_eviction_under_an_earlier_spec_is_not_counted_for_the_next():
    world = World.ready()
    evict(world, world.workers[0])
    world.settle().edit(image="other:2")
    assert (world.settle().status.phase, world.status.restarts) == ("Ready", 0)


HOUR = {"timeouts": {"runSeconds": 3600}}


def test_a_job_is_failed_at_its_deadline_whatever_restarts_came_between():
    world = World.ready(JOB, **HOUR)
    assert world.reconcile().requeue_after == 3600
    world.wait(1000).change_pod(world.head, terminating=True)
    assert world.settle().wait(2599).status.phase == "Ready"
    assert world.wait(1).status.phase == "Failed"
    assert (world.reason("Stalled"), world.reason("Succeeded")) == ("DeadlineExceeded",) * 2
    assert world.wait(86_400).pods == []


def test_the_deadline_holds_for_a_job_that_runs_while_another_role_is_not_up():
    world = World(JOB, JOB | {"role": "eval"}, **HOUR)
    world.kuberay_works = False
    world.reconcile()
    for role in (None, "worker", "worker"):
        world.add_pod(role)
    assert world.settle().wait(3599).status.phase == "Provisioning"
    assert world.wait(1).reason() == "DeadlineExceeded"


def test_a_warm_role_does_not_start_the_clock():
    world = World(WARM, JOB | {"role": "eval"}, **HOUR)
    world.kuberay_works = False
    world.reconcile()
    for role in (None, "worker", "worker"):
        world.add_pod(role)
    assert world.settle().status.start_time is None


def test_the_deadline_gives_the_job_its_stop_time():
    world = World.ready(JOB, timeouts={"runSeconds": 60, "stopSeconds": 300})
    world.stuck_at = Step.STOPPING
    assert world.wait(60).coordinator.state.desired.stop
    assert not world.wait(300).actions_of(DeleteCluster)


def test_the_deadline_stops_the_ranks_of_pods_that_are_kept():
    world = World.ready(JOB, releaseAfterFinishedSeconds=600, **HOUR)
    assert world.wait(3600).coordinator.report().roles[0].step is Step.STOPPED
    assert len(world.pods) == 3


def test_a_job_that_succeeded_while_the_operator_was_down_is_not_failed_for_its_deadline():
    world = World.ready(JOB, **HOUR)
    world.finish_job()
    world.overrides["connection"] = ConnectionState()
    world.wait(7200).overrides.clear()
    assert world.settle().status.phase == "Succeeded"


def test_time_before_the_start_does_not_count_and_a_suspension_starts_the_clock_again():
    world = World(JOB, **HOUR)
    world.kuberay_works = False
    world.settle().wait(7200).kuberay_works = True
    world.settle().wait(3000).edit(JOB, suspend=True, **HOUR)
    world.settle().wait(7200).edit(JOB, **HOUR)
    assert world.settle().wait(3599).status.phase == "Ready"
    world.cluster = replace(world.cluster, suspended=True)
    assert world.settle().wait(7200).reason() == "Queued"


def test_a_deadline_that_is_added_to_a_running_job_counts_from_its_start():
    world = World.ready(JOB)
    world.wait(3000).edit(JOB, **HOUR)
    assert world.settle().reconcile().requeue_after == 600
