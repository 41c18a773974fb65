"""Spares, elastic roles and fencing, with real kubelets, and nodes that are cut off."""

import re
import shutil

import pytest
import yaml

from bench.spares import cordoned
from bench.step_log import Line
from hack import paths
from hack.groups import on_each_node
from hack.waiting import wait_for
from tests.e2e import operator_control
from tests.e2e.inspection import evict, logs, reason

EXAMPLE = paths.ROOT / "examples/elastic"
NODE_NAME = {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}


def spec_of(cluster, role, **recovery):
    head = {"nodeSelector": cluster.system_node_selector}
    return {"head": head, "workers": [role], "recovery": {"maxRestarts": 0, **recovery}}


def ready_with(group, pods, spares=0, timeout=150):
    def met(status):
        role = status.workers[0] if status.phase == "Ready" else None
        return role and (len(role.pods), [s.ready for s in role.spares]) == (pods, [True] * spares)

    return group.wait(met, f"{pods} members and {spares} spares", timeout)


def reasons(group):
    return [event["reason"] for event in group.events()]


def test_a_spare_takes_over_without_the_operator_and_another_is_made(local_cluster, apply, log):
    group = apply("spared", spec_of(local_cluster, log.role(replicas=2, spares=1, preload=True)))
    (before,) = ready_with(group, 2, spares=1).workers
    first = log.attempt()
    assert "disruption budget" in evict(group, before.spares[0].name, check=False)
    with operator_control.stopped(local_cluster):
        group.kubectl("delete", "pod", before.pods[0].name, "--wait=false")
        second = log.attempt(first[0].attempt, world_size=2)
    group.wait_ready(after_epoch=second[0].attempt - 1)
    status = ready_with(group, 2, spares=1)
    assert [pod.name for pod in status.workers[0].pods] == [
        before.spares[0].name,
        before.pods[1].name,
    ]
    assert (status.restarts, status.last_failure.pod) == (0, before.pods[0].name)
    assert "SpareUsed" in reasons(group) and not log.overlaps()


def test_a_node_that_is_cut_off_stops_writing_before_the_others_go_on(local_cluster, apply, log):
    near, far, *_ = local_cluster.nodes
    (log.folder / "deaf").touch()
    role = on_each_node(log.role(replicas=2, minReplicas=1))
    group = apply("fenced", spec_of(local_cluster, role, shrinkAfterSeconds=0))
    first = log.attempt(world_size=2)
    cut_off = next(p.first_rank for p in ready_with(group, 2).workers[0].pods if p.node == far)
    with local_cluster.partition(near, far):
        alone = log.attempt(first[0].attempt)
        status = group.wait_ready(first[0].attempt)
    assert (alone[0].world_size, status.world_size, status.restarts) == (1, 1, 0)
    assert "runs on 1 of its 2 pods" in status.condition("Ready").message
    own = [line for line in log.lines() if (line.attempt, line.rank) == (first[0].attempt, cut_off)]
    last_step = max(line.time for line in own if line.kind == "step")
    assert own[-1].time - last_step > 5, "it did not write while cut off"
    assert not log.overlaps()


def test_a_write_of_an_earlier_attempt_would_be_caught(log):
    late = Line("write", 1, 0, 2, 3.0, 7, False)
    log.lines().extend([late._replace(time=1.0), late._replace(attempt=2, time=2.0), late])
    assert log.overlaps() == [late]


@pytest.mark.slow
def test_kubectl_scale_resizes_an_elastic_job_in_place(local_cluster, apply, log):
    group = apply("scaled", spec_of(local_cluster, log.role(replicas=2, minReplicas=1)))
    before, attempt = ready_with(group, 2), log.attempt(world_size=2)
    for size in (3, 1):
        group.kubectl("scale", "cg", group.name, f"--replicas={size}")
        attempt = log.attempt(attempt[0].attempt)
        status = ready_with(group, size)
        assert attempt[0].world_size == status.world_size == size
        assert status.workers[0].pods[0] == before.workers[0].pods[0]
        assert status.coordinator.instance == before.coordinator.instance
        wait_for(lambda size=size: len(group.pods("worker")) == size, "the surplus to go")
        assert group.kubectl("get", "pdb", "-o=jsonpath={..minAvailable}") == str(size + 1)
    spec = group.history[-1].group.spec
    assert (spec.replicas, spec.workers[0].replicas, status.last_failure) == (None, 1, None)
    assert reasons(group).count("Resized") == 2 and not log.overlaps()


@pytest.mark.slow
def test_a_role_starts_at_its_minimum_waits_below_it_and_says_so(local_cluster, apply, log):
    near, far, *_ = local_cluster.nodes
    role = on_each_node(log.role(replicas=3, minReplicas=2, spares=1))
    group = apply("least", spec_of(local_cluster, role))
    status = ready_with(group, 2)
    assert re.search("2 of its 3 pods.*anti-affinity", status.condition("Ready").message)
    pod = next(pod for pod in status.workers[0].pods if pod.node == far)
    with cordoned(local_cluster, far):
        group.kubectl("delete", "pod", pod.name)
        waiting = group.wait(lambda s: reason(s) == "BelowMinReplicas", "the wait")
        assert "has 1 of the 2 pods" in waiting.condition("Ready").message
    assert {pod.node for pod in ready_with(group, 2).workers[0].pods} == {near, far}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fails_if", "avoided"), [('"$NODE" = node2', ["node2"]), ('"$RANK" = 1', None)]
)
def test_a_node_is_avoided_only_if_the_failure_stays_on_it(local_cluster, apply, fails_if, avoided):
    script = f"if [ {fails_if} ]; then sleep 2; exit 7; fi; exec sleep 3600"
    spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname"}
    spread |= {"whenUnsatisfiable": "DoNotSchedule"}
    spread |= {"labelSelector": {"matchLabels": {"ray.io/node-type": "worker"}}}
    template = {"spec": {"topologySpreadConstraints": [spread]}}
    role = {"replicas": 2, "command": ["sh", "-c", script], "env": [NODE_NAME]}
    recovery = {"maxRestarts": 4, "avoidNodeAfterFailures": 2}
    group = apply("avoiding", spec_of(local_cluster, role | {"template": template}, **recovery))

    def settled(status):
        nodes = {pod.node for role in status.workers for pod in role.pods}
        return status.phase == "Failed" or (status.phase == "Ready" and nodes == {"node1"})

    status = group.wait(settled, "the verdict", 240)
    assert status.avoided_nodes == avoided
    assert (status.phase, status.restarts) == (("Ready", 2) if avoided else ("Failed", 4))
    assert {failure.node for failure in status.failures} == set(avoided or ["node1", "node2"])


@pytest.mark.slow
def test_the_example_trains_through_the_loss_and_the_return_of_a_node(local_cluster, apply, log):
    near, far, *_ = local_cluster.nodes
    spec = yaml.safe_load((EXAMPLE / "group.yaml").read_text())["spec"]
    (role,) = spec["workers"]
    shutil.copy(EXAMPLE / "train.py", log.folder)
    shared = log.pod_spec["volumes"][0]["hostPath"]
    for volume in (volumes := role["template"]["spec"]["volumes"]):
        volumes[volumes.index(volume)] = {"name": volume["name"], "hostPath": shared}
    group = apply("elastic", spec | {"head": {"nodeSelector": local_cluster.system_node_selector}})
    pod = next(pod.name for pod in ready_with(group, 2).workers[0].pods if pod.node == near)
    wait_for(lambda: list(log.folder.glob("step-*/.metadata")), "a checkpoint", 120)
    local_cluster.power_off(far)
    try:
        wait_for(lambda: re.search(r"on 1 ranks\n(.*\n)*.*step", logs(group, pod)), "a step", 120)
    finally:
        local_cluster.power_on(far)
    grown = r"step (\d+) loss \S+\n(?:.*\n)*?.*after step (\d+) on 2 ranks\n(?:.*\n)*?.*loss"

    def since_the_loss():
        text = logs(group, pod).partition("on 1 ranks")[2]
        return re.search(grown, text) and text

    text = wait_for(since_the_loss, "a step after growing back", 300, 1)
    steps = [(int(step), float(loss)) for step, loss in re.findall(r"step (\d+) loss (\S+)", text)]
    numbers = [step for step, _ in steps]
    assert numbers == list(range(numbers[0], numbers[-1] + 1)), "growing back has lost steps"
    assert numbers[0] > 20 and group.status.restarts == 0

    # The same losses as in a run of one rank that nothing disturbs.
    alone = "RANK=0 WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=29777"
    quick = "import time; time.sleep = lambda _: 0; exec(open('/code/train.py').read())"
    argv = ("env", *alone.split(), "python", "-c", quick, "/dev/shm/alone", str(numbers[-1]))
    expected = dict(re.findall(r"step (\d+) loss (\S+)", group.exec(pod, *argv)))
    assert [loss for _, loss in steps] == pytest.approx(
        [float(expected[str(step)]) for step in numbers], rel=1e-2
    )
