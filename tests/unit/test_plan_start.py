"""From apply to Ready, and the status of a group that cannot become Ready."""

import json
from dataclasses import replace

import pytest

from kubecollective_operator.model.observation import (
    Cause,
    ConnectionState,
    Crash,
    ObservedCluster,
    ObservedContainer,
    ObservedNode,
)
from kubecollective_operator.plan import plan
from kubecollective_operator.plan.actions import AddFinalizer, CreateCluster, Plan, SendDesiredState
from kubecollective_worker.contracts.protocol import MAX_MESSAGE, Step
from tests.status_invariants import STEPS
from tests.unit.builders import JOB, WARM, crashed, waiting
from tests.unit.world import World


def test_nothing_is_created_before_the_finalizer_is_stored():
    observed = World().observe()
    metadata = observed.group.metadata.model_copy(update={"finalizers": []})
    bare = observed.group.model_copy(update={"metadata": metadata})
    assert plan(replace(observed, group=bare)).actions == (AddFinalizer(),)


def test_a_new_group_goes_through_each_phase_with_one_event_for_each_step():
    world = World().settle()
    phases = list(dict.fromkeys(status.phase for status in world.statuses))
    assert phases == ["Pending", "Provisioning", "Initializing", "Ready"]
    reasons = [event.reason for event in world.events]
    assert [reason for reason in reasons if reason in (*STEPS, "Ready")] == [*STEPS, "Ready"]
    assert len(set(reasons)) == len(reasons)
    assert not any(event.warning for event in world.events)
    assert len(world.actions_of(CreateCluster)) == 1


def test_a_ready_group_shows_its_ranks_and_what_was_measured():
    world = World.ready(WARM | {"role": "trainer", "gpu": {"count": 2}}, {"role": "rollout"})
    status = world.status
    assert (status.world_size, status.ready_ranks, status.backend) == (5, 5, "nccl,gloo")
    table = {role.role: [pod.first_rank for pod in role.pods] for role in status.workers}
    assert table == {"trainer": [0, 2], "rollout": [0]}
    assert [role.epoch for role in status.workers] == [1, 2]
    assert status.verification.bus_bandwidth == 10**9


@pytest.mark.parametrize("role", [WARM, JOB], ids=["warm", "job"])
def test_a_settled_group_causes_no_write_and_no_polling(role):
    world = World.ready(role)
    settled = world.status
    world.now += 86_400
    assert world.reconcile() == Plan(settled)


def test_a_new_operator_keeps_the_status_until_the_coordinator_has_answered():
    world = World.ready()
    world.overrides["connection"] = ConnectionState()
    assert world.reconcile().requeue_after
    assert (world.statuses, world.actions) == ([], [])


@pytest.mark.parametrize("crash_step", range(4))
def test_an_operator_that_crashes_between_the_status_and_the_actions_creates_nothing_twice(
    crash_step,
):
    world = World()
    for step in range(crash_step + 1):
        world.reconcile(apply_actions=step != crash_step)
        world.tick()
    world.settle()
    assert (world.status.phase, world.epochs, world.status.restarts) == ("Ready", [1], 0)
    assert len(world.actions_of(CreateCluster)) == 1


def test_a_report_about_pods_that_are_gone_does_not_keep_the_group_ready():
    world = World.ready()
    world.remove_pod(world.workers[0])
    world.add_pod("worker")
    assert world.coordinator.report().roles[0].step is Step.READY
    world.reconcile()
    assert (world.status.phase, world.status.ready_ranks) == ("Recovering", 0)


def test_pods_in_one_zone_get_adjacent_ranks():
    world = World({"replicas": 4}, topologyKeys=["zone"])
    zones = {"a": "west", "b": "east", "c": "west", "d": "east"}
    world.overrides["nodes"] = {node: ObservedNode({"zone": zone}) for node, zone in zones.items()}
    world.reconcile()
    for node in zones:
        world.add_pod("worker", node=node)
    assert [pod.node for pod in world.settle().status.workers[0].pods] == ["b", "d", "a", "c"]


def test_the_status_does_not_change_for_each_pod_that_comes_up():
    world = World({"replicas": 64})
    world.reconcile()
    world.add_pod(None)
    world.reconcile()
    world.statuses.clear()
    world.actions.clear()
    for _ in range(63):
        world.add_pod("worker")
        world.reconcile()
    assert (world.statuses, world.actions_of(SendDesiredState)) == ([], [])
    assert world.settle().is_true("Ready")


def test_the_status_of_512_pods_with_long_names_and_a_long_failure_fits_in_256_kib():
    role = "r" * 50
    world = World({"role": role, "replicas": 512, "ranksPerPod": 8}, name="g" * 41)
    world.reconcile()
    for index in range(512):
        world.add_pod(role, node=f"{index:03}".ljust(253, "n"))
    world.settle().fail_rank(role, message="m" * 50_000, log_tail="l" * 50_000)
    world.reconcile()
    assert len(world.status.workers[0].pods) == 512
    assert len(json.dumps(world.status.to_dict(), separators=(",", ":"))) < 256 << 10


def starting(**fields):
    """A group whose pods exist, and have not joined."""
    world = World(**fields)
    world.reconcile()
    world.tick()
    return world


def containers(*found):
    return {"containers": found}


POD_PROBLEMS = {
    "no node has the GPUs": (
        {"node": "", "unschedulable": Cause("Unschedulable", "2 Insufficient nvidia.com/gpu")},
        "Unschedulable",
        "2 Insufficient nvidia.com/gpu",
    ),
    "the image cannot be pulled": (
        containers(waiting("worker", "ImagePullBackOff", "no such tag")),
        "ImagePullFailed",
        "no such tag",
    ),
    "a Secret in env is missing": (
        containers(waiting("worker", "CreateContainerConfigError", 'secret "hf" not found')),
        "CreateContainerConfigError",
        'secret "hf" not found',
    ),
    "the image has no Ray": (
        containers(crashed("worker", 78, "banner\nNoRay: the image has no Ray.\n")),
        "NoRay",
        "the image has no Ray.",
    ),
    "the image has no bash": (
        containers(crashed("worker", 78, "NoBash: the image has no `bash`.")),
        "NoBash",
        "the image has no `bash`.",
    ),
    "the image has no torch": (
        containers(crashed("worker", 78, "NoTorch: the image has no torch.")),
        "NoTorch",
        "the image has no torch.",
    ),
    "the image has no Python": (
        containers(crashed("worker", 128, '"python3": executable file not found', "StartError")),
        "ContainerCannotStart",
        "executable file not found",
    ),
    "a sidecar crashes": (
        containers(ObservedContainer("worker", running=True), crashed("proxy", 3, "bad config")),
        "ContainerCrashed",
        "container proxy: it ended with 3 (Error). bad config",
    ),
}


@pytest.mark.parametrize(("fields", "reason", "text"), POD_PROBLEMS.values(), ids=POD_PROBLEMS)
def test_a_pod_that_cannot_start_is_named_with_the_original_message(fields, reason, text):
    world = starting()
    pod = world.workers[1]
    world.change_pod(pod, **fields)
    world.reconcile()
    assert (world.reason(), world.reason("Provisioned")) == (reason, reason)
    assert pod.name in world.message()
    assert text in world.message()
    assert (world.events[-1].reason, world.events[-1].warning) == (reason, True)


@pytest.mark.parametrize(
    "container",
    [
        waiting("worker", "ContainerCreating"),
        waiting("worker", "PodInitializing"),
        ObservedContainer("worker", running=True, crash=Crash("Error", 1)),
    ],
    ids=["being created", "initializing", "running again after a crash"],
)
def test_a_container_that_is_still_starting_is_not_reported_as_a_problem(container):
    world = starting()
    world.change_pod(world.workers[0], containers=(container,))
    world.reconcile()
    assert world.reason() == "WaitingForPods"


def test_a_head_whose_image_is_at_fault_is_named_first_and_is_not_replaced():
    world = starting()
    world.change_pod(world.workers[0], **containers(waiting("worker", "ErrImagePull")))
    world.change_pod(world.head, **containers(crashed("ray-head", 78, "NoRay: none here")))
    world.reconcile()
    assert (world.reason(), world.status.restarts) == ("NoRay", 0)
    assert world.cluster


def test_a_very_long_message_is_truncated():
    world = starting()
    world.change_pod(world.workers[0], unschedulable=Cause("Unschedulable", "x" * 100_000))
    world.reconcile()
    assert len(world.message()) == MAX_MESSAGE


@pytest.mark.parametrize(
    ("why", "reason"),
    [("exceeded quota: gpus", "QuotaExceeded"), ("violates PodSecurity", "PodsRefused")],
)
def test_refused_pods_are_reported_once_however_often_kuberay_tries(why, reason):
    world = World()
    world.reconcile()
    world.statuses.clear()
    for suffix in ("x7k2p", "9qb4z"):
        creation_error = Cause(
            "FailedCreateWorkerPod", f'pods "demo-worker-{suffix}" is forbidden: {why}'
        )
        world.cluster = replace(world.cluster, creation_error=creation_error)
        world.reconcile()
    assert (world.reason(), len(world.statuses)) == (reason, 1)
    assert why in world.message()


def test_a_kuberay_that_makes_no_pods_is_named_within_30_seconds():
    world = World()
    world.kuberay_works = False
    assert world.settle().reason() == "WaitingForPods"
    assert world.wait(30 - world.reconcile().requeue_after).reason() == "KubeRayMissing"


def test_a_cluster_that_is_refused_is_tried_again():
    world = World()
    world.overrides["creation_error"] = Cause("KubeRayMissing", "Install KubeRay.")
    planned = world.reconcile()
    assert (world.reason(), planned.actions) == ("KubeRayMissing", (CreateCluster(),))
    assert planned.requeue_after


def test_somebody_elses_cluster_of_the_same_name_is_never_touched():
    world = World()
    world.cluster = ObservedCluster("demo", "their-cluster", owner_uid="somebody-else")
    assert (world.reconcile().actions, world.reason()) == ((), "NameTaken")
    world.delete()
    world.reconcile()
    assert world.gone
    assert world.cluster


def test_a_group_stalls_at_its_deadline_and_continues_when_the_cause_is_fixed():
    world = World(timeouts={"provisioningSeconds": 100})
    world.kuberay_works = False
    assert world.settle().wait(99).is_true("Reconciling")
    assert world.wait(1).reason("Stalled") == "KubeRayMissing"
    assert (world.events[-1].reason, world.events[-1].warning) == ("Stalled", True)
    assert world.reconcile().requeue_after
    world.kuberay_works = True
    assert world.settle().is_true("Ready")


def test_ranks_that_keep_failing_to_join_stall_at_the_rendezvous_deadline_with_no_restart():
    world = World(timeouts={"rendezvousSeconds": 60})
    world.stuck_at = Step.RENDEZVOUS
    world.settle().fail_rank(reason="NoCUDA", counted=False)
    assert world.settle().reason("Reconciling") == "NoCUDA"
    assert (world.wait(60).reason("Stalled"), world.status.restarts) == ("NoCUDA", 0)
    world.stuck_at = None
    assert world.settle().is_true("Ready")


def test_ranks_whose_processes_never_start_stall_at_the_provisioning_deadline():
    world = World(timeouts={"provisioningSeconds": 300})
    world.stuck_at = Step.PREPARING
    assert world.settle().wait(300).is_true("Stalled")


def test_an_actor_may_take_longer_to_load_than_a_rendezvous_may():
    world = World(WARM | {"actor": "serve:Model"})
    world.stuck_at = Step.LAUNCHING
    assert world.settle().wait(800).reason("Reconciling") == "Launching"


def test_a_new_coordinator_has_time_to_start_before_it_is_reported_unreachable():
    world = starting()
    world.overrides["connection"] = ConnectionState(
        error="connection refused", error_since=world.now
    )
    assert world.wait(5).reason() == "WaitingForPods"
    assert world.wait(20).reason() == "CoordinatorUnreachable"
