"""Snapshots with real kubelets: a node that loses power, a resize, and a suspension."""

import random
import re
import shutil
import time

import pytest
import yaml

from bench.step_log import MOUNT
from hack import paths
from hack.groups import on_each_node
from hack.waiting import wait_for
from tests.e2e.inspection import logs
from tests.snapshot_runs import Run


def spec_of(cluster, role, **snapshots):
    recovery = {"snapshots": {"memory": "64Mi", **snapshots}, "shrinkAfterSeconds": 0}
    head = {"nodeSelector": cluster.system_node_selector}
    return {"head": head, "workers": [role], "recovery": recovery}


def test_a_job_loses_no_step_to_a_deleted_pod_or_a_suspension(local_cluster, apply, log):
    run = Run(log.folder, "fsdp random")
    role = log.role(replicas=2, command=run.command(f"{MOUNT}/saved", mount=MOUNT, pause=0.05))
    role["resources"] = {"requests": {"memory": "100Mi"}, "limits": {"memory": "2Gi"}}
    group = apply("kept", spec_of(local_cluster, on_each_node(role)))
    ranks, pod = run.with_snapshot(), group.wait_ready().workers[0].pods[1].name
    memory = "-o=jsonpath={.spec.containers[0].resources..memory}"
    assert set(group.kubectl("get", "pod", pod, memory).split()) == {"164Mi", "2112Mi"}
    group.kubectl("delete", "pod", pod, "--wait=false")
    ranks = run.with_snapshot(ranks[0].attempt)
    assert group.wait(lambda s: s.progress and s.progress.snapshot_step, "the snapshot's step")
    group.patch({"suspend": True})
    wait_for(lambda: not group.pods("worker"), "the pods to go", 120, 1)
    group.patch({"suspend": False})
    ranks = run.with_snapshot(ranks[0].attempt)
    first = group.wait_ready(ranks[0].attempt - 1).workers[0].pods[0].name
    assert "there is no snapshot. Loading the checkpoint" in logs(group, first)
    assert run.redone() == [0, 0]
    run.compare(world_size=2)


@pytest.mark.slow
def test_a_job_is_the_same_bit_for_bit_after_a_node_loses_power(local_cluster, apply, log):
    run, far = Run(log.folder, "fsdp random"), local_cluster.nodes[1]
    role = log.role(replicas=2, command=run.command(mount=MOUNT, pause=0.05))
    apply("powered", spec_of(local_cluster, on_each_node(role)))
    ranks = run.with_snapshot()
    time.sleep(random.Random(0).random())
    local_cluster.power_off(far)
    local_cluster.power_on(far)
    run.with_snapshot(ranks[0].attempt, timeout=360)
    assert len(run.redone()) == 1
    run.compare(world_size=2)


@pytest.mark.slow
def test_the_example_goes_on_after_a_pod_is_deleted(local_cluster, apply, log):
    example = paths.ROOT / "examples/snapshots"
    shutil.copy(example / "train.py", log.folder)
    spec = yaml.safe_load((example / "group.yaml").read_text())["spec"]
    code = {"name": "code", "hostPath": log.pod_spec["volumes"][0]["hostPath"]}
    spec["workers"][0]["template"]["spec"]["volumes"] = [code]
    group = apply("snapshots", spec)
    status = group.wait(lambda s: s.progress and s.progress.snapshot_step, "a snapshot", 150)
    first, second = (pod.name for pod in status.workers[0].pods)
    group.kubectl("delete", "pod", second, "--wait=false")
    said = r"stopping, with a snapshot of step (\d+).*restored the snapshot of step \1 "
    wait_for(lambda: re.search(said, logs(group, first), re.DOTALL), "the restore", 150, 1)


@pytest.mark.slow
def test_scaling_down_past_both_copies_loses_no_step(local_cluster, apply, log):
    run = Run(log.folder, "fsdp")
    role = log.role(replicas=3, minReplicas=1, command=run.command(mount=MOUNT, pause=0.1))
    group = apply("scaled", spec_of(local_cluster, role))
    ranks = run.with_snapshot(world_size=3)
    group.kubectl("scale", "cg", group.name, "--replicas=1")
    run.with_snapshot(ranks[0].attempt, world_size=1)
    assert set(run.redone()) == {0}
    run.compare(world_size=1, exact=False)
