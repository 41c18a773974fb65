"""CPU pods: their manifests, and that nothing which happens to them reaches the ranks."""

from dataclasses import replace

import pytest

from kubecollective.api import CPU_GROUP, ROLE_LABEL, CpuPodsStatus
from kubecollective.local_group import host
from kubecollective_operator.manifests.disruption import disruption_budget
from kubecollective_operator.manifests.network import has_host_network
from kubecollective_operator.model.names import spec_hash
from kubecollective_operator.model.observation import Cause, ObservedContainer, StorageEviction
from kubecollective_operator.plan.actions import CreateCluster, RemovePod, ResizeRole
from tests.unit import builders
from tests.unit.builders import JOB, WARM, env
from tests.unit.world import World

TWO = {"replicas": 2}
RUNNING = (ObservedContainer("worker", running=True),)


def cpu_pods(world):
    return [pod for pod in world.pods if pod.is_cpu_pod]


@pytest.fixture
def world():
    world = World.ready(JOB, cpuPods=TWO)
    for pod in cpu_pods(world):
        world.change_pod(pod, containers=RUNNING)
    assert world.settle().status.cpu_pods == CpuPodsStatus(ready=2)
    return world


def test_they_get_the_groups_settings_but_no_gpu_and_no_role():
    own = {
        "resources": {"limits": {"cpu": 16}},
        "nodeSelector": {"pool": "cpu"},
        "env": [{"name": "B", "value": "own"}],
    }
    _, role, cpu = builders.groups(
        {"gpu": {"count": 8}},
        cpuPods=TWO | own,
        env=[{"name": name, "value": "shared"} for name in "AB"],
        envFrom=[{"secretRef": {"name": "tokens"}}],
        imagePullSecrets=[{"name": "registry"}],
    )
    pod, ranks_pod = cpu["template"]["spec"], role["template"]["spec"]
    (container,), (ranks_container,) = pod["containers"], ranks_pod["containers"]
    assert (cpu["groupName"], cpu["replicas"]) == (CPU_GROUP, 2)
    assert (container["image"], container["resources"]) == ("worker:cpu", own["resources"])
    assert (pod["nodeSelector"], pod["tolerations"]) == ({"pool": "cpu"}, [])
    expected = {"A": "shared", "B": "own", "NVIDIA_VISIBLE_DEVICES": "void"}
    assert expected.items() <= env(container).items()
    for field in ("securityContext", "imagePullSecrets", "automountServiceAccountToken"):
        assert pod[field] == ranks_pod[field]
    for field in ("securityContext", "envFrom"):
        assert container[field] == ranks_container[field]
    labels = cpu["template"]["metadata"]["labels"]  # The network policy selects by these.
    assert role["template"]["metadata"]["labels"] == labels | {ROLE_LABEL: "worker"}


def test_only_they_offer_ray_cpus():
    offered = [part["rayStartParams"].get("num-cpus") for part in builders.groups(cpuPods=TWO)]
    assert offered == ["0", "0", None]
    assert "num-cpus" not in builders.groups()[1]["rayStartParams"]


def test_the_head_has_room_for_ray_datas_actor_and_a_rank_prints_readable_progress():
    def settings(**fields):
        head, role = (pod["containers"][0] for pod in builders.pods(**fields)[:2])
        return head["resources"]["requests"]["memory"], env(role).get("RAY_TQDM")

    assert (settings(), settings(cpuPods=TWO)) == (("384Mi", None), ("512Mi", "0"))


def test_one_on_its_nodes_network_opens_rays_ports():
    assert has_host_network(builders.group(cpuPods={"template": {"spec": {"hostNetwork": True}}}))


def test_only_their_number_can_change_without_new_pods():
    def hashed(**fields):
        return spec_hash(builders.spec(**fields))

    assert hashed(cpuPods={}) == hashed(cpuPods=TWO) == hashed(cpuPods={"replicas": 0})
    assert len({hashed(), hashed(cpuPods={}), hashed(cpuPods={"nodeSelector": {"a": "b"}})}) == 3


def test_a_jobs_disruption_budget_neither_keeps_nor_counts_them(world):
    budget = disruption_budget(world.group, world.cluster)["spec"]
    assert budget["minAvailable"] == 3
    assert budget["selector"]["matchExpressions"] == [
        {"key": "ray.io/group", "operator": "NotIn", "values": [CPU_GROUP]}
    ]


def test_the_group_is_ready_without_them_and_says_what_they_lack(world):
    pod = cpu_pods(world)[0]
    full = Cause("Unschedulable", "Insufficient cpu")
    world.change_pod(pod, node="", containers=(), unschedulable=full)
    status = world.wait(3600).status
    assert status.phase == "Ready"
    assert status.cpu_pods == CpuPodsStatus(ready=1, message=f"Pod {pod.name}: Insufficient cpu")


def test_a_quota_that_refuses_them_is_reported(world):
    world.kuberay_works = False
    world.remove_pod(cpu_pods(world)[0])
    world.cluster = replace(world.cluster, creation_error=Cause("Failed", "exceeded quota"))
    assert (world.settle().status.phase, world.status.cpu_pods.message) == (
        "Ready",
        "exceeded quota",
    )


def test_their_refusal_is_not_given_as_the_reason_that_the_ranks_wait():
    world = World(JOB, cpuPods=TWO)
    world.kuberay_works = False
    world.settle()
    for role in (None, "worker", "worker"):
        world.add_pod(role, node="", ip="", containers=())
    world.cluster = replace(world.cluster, creation_error=Cause("Failed", "exceeded quota"))
    assert world.settle().reason() == "WaitingForPods"
    world.remove_pod(next(pod for pod in world.pods if pod.role))
    assert world.settle().reason() == "QuotaExceeded"


@pytest.mark.parametrize("fault", ["deleted", "evicted for its storage", "node lost"])
def test_a_lost_one_is_replaced_and_the_ranks_run_on(world, fault):
    before = world.status
    world.change_pod(cpu_pods(world)[0], node="cpu-node")
    pod = cpu_pods(world)[0]
    if fault == "node lost":
        world.lose_nodes("cpu-node")
    else:
        world.change_pod(pod, terminating=True)
    if fault == "evicted for its storage":
        world.overrides["disruptions"] = {pod.name: StorageEviction("Evicted", "too much", pod)}
    status = world.wait(1).status
    assert status == before.model_copy(update={"cpu_pods": CpuPodsStatus(ready=1)})
    assert len({each.name for each in cpu_pods(world)} - {pod.name}) == 2
    assert world.actions_of(RemovePod) == [RemovePod(pod)] * (fault == "node lost")


@pytest.mark.parametrize("replicas", [0, 1, 5])
def test_they_are_resized_under_a_running_job_and_the_ready_ones_stay(world, replicas):
    before, (unready, ready) = world.status, cpu_pods(world)
    world.change_pod(unready, containers=())
    world.edit(JOB, cpuPods={"replicas": replicas})
    status = world.settle().status
    assert (status.workers, status.epoch, status.phase) == (before.workers, before.epoch, "Ready")
    assert (len(cpu_pods(world)), ready in world.pods) == (replicas, replicas > 0)
    assert (len(world.actions_of(ResizeRole)), world.actions_of(CreateCluster)) == (1, [])


def test_in_a_queue_a_new_number_is_admitted_anew():
    world = World(WARM, cpuPods=TWO)
    world.queue = "team"
    world.settle().admit()
    world.settle().edit(WARM, cpuPods={"replicas": 3})
    assert (world.settle().reason(), world.cluster.replicas[CPU_GROUP]) == ("Queued", 3)
    assert world.actions_of(ResizeRole) == []


def test_they_go_with_the_job(world):
    world.finish_job()
    status = world.settle().status
    assert (status.phase, status.cpu_pods.ready, world.pods) == ("Succeeded", 0, [])


def test_a_local_group_keeps_their_number_and_variables():
    kept = TWO | {"env": [{"name": "A", "value": "b"}]}
    spec, warning = host.adapt_spec(builders.spec(cpuPods=kept | {"nodeSelector": {"a": "b"}}))
    assert spec == builders.spec(cpuPods=kept)
    assert warning.endswith(": spec.cpuPods.nodeSelector")
