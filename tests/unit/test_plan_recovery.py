"""The restart count, the epochs and the last failure, when ranks, pods or the operator fail."""

import random

import pytest

from kubecollective_operator.model.observation import Cause
from kubecollective_operator.plan.actions import CreateCluster, RemovePod
from kubecollective_operator.plan.desired_state import EPOCH_GRANT
from kubecollective_worker.coordinator import state_machine
from kubecollective_worker.coordinator.diagnosis import COUNTS_AS_RESTART
from tests.unit.builders import JOB, LEASE, ROLLOUT, WARM, WEIGHTS, crashed
from tests.unit.world import World


def rank_dies(world):
    world.fail_rank()


def coordinator_restarts(world):
    world.restart_coordinator()


def head_crashes(world):
    world.change_pod(world.head, containers=(crashed("ray-head", 1, "GCS died"),))


def head_is_deleted(world):
    world.change_pod(world.head, terminating=True)


def head_is_replaced_between_reconciles(world):
    world.remove_pod(world.head)
    world.add_pod(None)


def worker_is_deleted(world):
    world.change_pod(world.workers[0], terminating=True)


def cluster_is_deleted(world):
    world.cluster = None


def all_children_vanish_between_reconciles(world):
    world.cluster, world.pods, world.coordinator = None, [], None


def group_is_reset(world):
    world.coordinator.send(state_machine.Reset("worker"))


#: For each fault: the restarts it counts, whether it needs a new cluster, and lastFailure.reason.
FAULTS = {
    rank_dies: (1, False, "RankDied"),
    coordinator_restarts: (1, False, "CoordinatorRestarted"),
    head_crashes: (1, True, "HeadCrashed"),
    head_is_deleted: (0, True, "HeadLost"),
    head_is_replaced_between_reconciles: (0, True, "HeadLost"),
    worker_is_deleted: (0, False, "PodDeleted"),
    cluster_is_deleted: (0, True, "ClusterDeleted"),
    all_children_vanish_between_reconciles: (0, True, "ClusterDeleted"),
    group_is_reset: (0, False, None),
}
COUNTED = [fault for fault, (restarts, *_) in FAULTS.items() if restarts]
UNCOUNTED = [fault for fault in FAULTS if fault not in COUNTED]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_recovered_in_a_new_epoch_with_a_new_cluster_only_if_needed(fault):
    restarts, new_cluster, reason = FAULTS[fault]
    world = World.ready()
    fault(world)
    status = world.settle().status
    assert (status.phase, status.restarts) == ("Ready", restarts)
    assert status.epoch > 1
    assert {status.phase for status in world.statuses} == {"Recovering", "Ready"}
    assert len(world.actions_of(CreateCluster)) == new_cluster
    assert (status.last_failure and status.last_failure.reason) == reason
    assert not reason or sum(e.reason == reason and e.warning for e in world.events) == 1


@pytest.mark.parametrize("last", COUNTED)
def test_failures_of_ranks_coordinators_and_heads_share_max_restarts_and_then_fail(last):
    world = World.ready(JOB)
    for restarts, fault in enumerate(COUNTED, 1):
        fault(world)
        assert (world.settle().wait(LEASE).status.phase, world.status.restarts) == (
            "Ready",
            restarts,
        )
    last(world)
    assert (world.settle().status.phase, world.status.restarts) == ("Failed", 3)
    assert (world.reason("Stalled"), world.reason("Succeeded")) == ("RestartsExhausted",) * 2
    assert FAULTS[last][2] in world.message()
    assert (world.wait(86_400).cluster, world.pods) == (None, [])


@pytest.mark.parametrize("fault", UNCOUNTED)
def test_an_uncounted_fault_is_recovered_even_with_max_restarts_of_zero(fault):
    world = World.ready(recovery={"maxRestarts": 0})
    fault(world)
    assert world.settle().is_true("Ready")


@pytest.mark.parametrize(("failures", "phase"), [(3, "Ready"), (4, "Failed")])
def test_failures_while_the_operator_is_down_are_recovered_and_counted_once(failures, phase):
    world = World.ready()
    for _ in range(failures):
        world.fail_rank()
        for _ in state_machine.FORMING:
            world.tick()
    assert (world.settle().status.phase, world.status.restarts) == (phase, 3)


def test_the_next_coordinator_knows_how_many_restarts_came_before_it():
    world = World.ready(JOB)
    for fault in (rank_dies, head_crashes):
        fault(world)
        world.settle().wait(LEASE)
    assert state_machine.restarts(world.coordinator.state) == 2


@pytest.mark.parametrize(("role", "left"), [(WARM, 0), (JOB, 1)], ids=["warm", "job"])
def test_only_a_warm_groups_restart_count_is_reset_after_it_stays_ready(role, left):
    world = World.ready(role, recovery={"maxRestarts": 1, "healthyAfterSeconds": 100})
    world.fail_rank()
    assert world.settle().reconcile().requeue_after == (None if left else 100)
    assert world.wait(99).status.restarts == 1
    assert world.wait(1).status.restarts == left
    world.fail_rank()
    assert world.settle().status.phase == ("Failed" if left else "Ready")


def test_a_failure_between_two_reconciles_still_restarts_the_healthy_timer():
    world = World.ready(recovery={"healthyAfterSeconds": 100})
    world.now += 500
    world.fail_rank()
    for _ in state_machine.FORMING:
        world.tick()
    assert world.wait(99).status.restarts == 1


def test_lowering_max_restarts_below_the_count_fails_the_group_at_the_next_failure():
    world = World.ready()
    for _ in range(2):
        world.fail_rank()
        world.settle()
    world.edit(recovery={"maxRestarts": 1})
    assert world.settle().is_true("Ready")
    world.fail_rank()
    assert world.settle().status.phase == "Failed"


@pytest.mark.parametrize(("code", "reason"), [(2, "FatalExitCode"), (3, "AllRanksReady")])
def test_only_a_listed_exit_code_fails_the_job_at_once(code, reason):
    world = World.ready(JOB, recovery={"failOnExitCodes": [2]})
    world.fail_rank(reason="NonZeroExit", exit_code=code, log_tail="the log tail")
    failure = world.settle().status.last_failure
    assert (world.reason(), failure.exit_code, failure.log_tail) == (reason, code, "the log tail")


def test_a_pod_on_a_dead_node_is_replaced_and_the_survivors_keep_their_ranks():
    world = World({"replicas": 3})
    world.reconcile()
    for node in "abc":
        world.add_pod("worker", node=node)
    first, _, last = world.settle().status.workers[0].pods
    world.lose_nodes("b")
    assert world.settle().is_true("Ready")
    assert [action.pod.node for action in world.actions_of(RemovePod)] == ["b"]
    assert world.status.workers[0].pods[::2] == [first, last]


def test_a_pod_that_the_coordinator_has_abandoned_is_replaced():
    world = World.ready()
    abandoned = world.workers[1]
    world.coordinator.abandoned = (abandoned.uid, "a-pod-of-another-group")
    assert world.settle().actions_of(RemovePod) == [RemovePod(abandoned)]


def test_the_reason_for_an_eviction_is_added_to_the_failure_once_even_if_it_comes_late():
    world = World.ready()
    world.fail_rank(reason="PodDeleted", message="Told to stop.", pod="p", counted=False)
    world.settle().overrides["disruptions"] = {"p": Cause("Preempted", "a higher priority")}
    world.settle().overrides.clear()
    failure = world.settle().status.last_failure
    assert (failure.reason, failure.message) == ("Preempted", "Told to stop: a higher priority")


@pytest.mark.parametrize(("age", "reason"), [(0, "OOMKilled"), (3600, "PodLost")])
def test_a_lost_pod_is_explained_only_by_a_crash_of_that_time(age, reason):
    world = World.ready()
    pod = world.workers[0]
    world.fail_rank(reason="PodLost", pod=pod.name)
    crash = crashed("worker", 137, reason="OOMKilled", time=world.now - age)
    world.change_pod(pod, containers=(crash,))
    assert world.settle().status.last_failure.reason == reason


def test_a_job_has_a_disruption_budget_until_it_stalls_and_a_warm_group_never():
    assert not World.ready(WARM).has_disruption_budget
    world = World.ready(JOB, timeouts={"provisioningSeconds": 100})
    world.kuberay_works = False
    worker_is_deleted(world)
    assert world.settle().has_disruption_budget
    assert not world.wait(100).has_disruption_budget


def test_a_coordinator_gets_more_epochs_before_it_runs_out():
    world = World.ready()
    for _ in range(5):
        for _ in range(EPOCH_GRANT // 2 - 1):
            group_is_reset(world)
        world.settle()
    assert world.epochs == list(range(1, 5 * (EPOCH_GRANT // 2 - 1) + 2))


def test_epochs_that_a_lost_coordinator_never_reported_are_not_used_again():
    world = World.ready()
    for _ in range(3):
        group_is_reset(world)
    all_children_vanish_between_reconciles(world)
    world.edit(image="other:2")
    assert world.settle().status.epoch > world.epochs[-2] == 4


@pytest.mark.parametrize("seed", range(25))
def test_in_any_history_epochs_only_grow_and_the_group_ends_ready_or_finished(seed):
    rng = random.Random(seed)
    roles = rng.choice([[WARM], [JOB], [JOB, ROLLOUT], [WARM, ROLLOUT]])
    fields = {"recovery": {"maxRestarts": rng.choice([1, 50])}}
    fields["releaseAfterFinishedSeconds"] = rng.choice([0, 100])
    fields["links"] = [WEIGHTS] if roles == [WARM, ROLLOUT] else []
    world = World(*roles, **fields)
    for step in range(100):
        world.now += rng.choice([0, 0, 0, 0.3, 2, 2, 1000 * (rng.random() < 0.2)])
        if rng.random() < 0.7:
            world.reconcile(apply_actions=rng.random() < 0.9)
        if rng.random() < 0.7:
            world.tick()
        running = world.head and world.workers and "worker" in world.coordinator.state.roles
        if running and world.cluster and rng.random() < 0.15:
            rng.choice(list(FAULTS))(world)
        elif running and JOB in roles and rng.random() < 0.03:
            world.finish_job()
        elif rng.random() < 0.02:
            world.edit(*roles, image=f"image:{step}", **fields)
        elif rng.random() < (0.2 if world.group.spec.suspend else 0.02):
            spec = world.group.spec
            world.edit(*roles, image=spec.image, suspend=not spec.suspend, **fields)
    world.edit(*roles, image=world.group.spec.image, **fields)
    world.settle().wait(max(LEASE, state_machine.LONGEST_BACKOFF))
    assert world.status.phase in ("Ready", "Succeeded", "Failed")
    assert world.epochs == sorted(set(world.epochs))
    assert all(status.restarts <= fields["recovery"]["maxRestarts"] for status in world.statuses)
    world.delete()
    assert (world.settle().gone, world.cluster, world.pods) == (True, None, [])


@pytest.mark.parametrize("reason", COUNTS_AS_RESTART)
def test_every_kind_of_failure_gets_one_warning_event_with_its_message(reason):
    world = World.ready(WARM)
    world.fail_rank(reason=reason, message="Rank 1 failed")
    world.settle()
    found = [(event.message, event.warning) for event in world.events if event.reason == reason]
    assert found == [("Rank 1 failed", True)]
