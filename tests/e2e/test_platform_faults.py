"""Faults of the platform around a job: what the operator makes of real kubelets and KubeRay."""

import json

import pytest

from hack.waiting import wait_for
from kubecollective_operator.model.timestamps import seconds
from kubecollective_operator.plan.contact import UNREACHABLE_HEAD_SECONDS
from tests.e2e.inspection import logs, pids, reason, send_signal

SLEEPS = {"command": ["sh", "-c", "echo started; exec sleep 3600"]}


def on(node):
    return {"nodeSelector": {"kubernetes.io/hostname": node}}


def with_volume(volume):
    worker = {"name": "worker", "volumeMounts": [{"name": "data", "mountPath": "/data"}]}
    return {"template": {"spec": {"containers": [worker], "volumes": [{"name": "data", **volume}]}}}


def set_finalizers(group, pod, finalizers):
    patch = json.dumps({"metadata": {"finalizers": finalizers}})
    group.kubectl("patch", "pod", pod, "--type=merge", "-p", patch)


def test_a_job_outlives_a_missing_volume_and_a_pod_that_stays_terminating(apply):
    group = apply("job", {"workers": [SLEEPS | with_volume({"configMap": {"name": "data"}})]})
    message = (
        group.wait(lambda s: reason(s) == "FailedMount", "FailedMount").condition("Ready").message
    )
    pod = group.pods("worker")[0]["metadata"]["name"]
    assert pod in message
    assert 'configmap "data" not found' in message
    group.kubectl("create", "configmap", "data")
    before = group.wait_ready()
    # The kubelet's probe reaches the coordinator without the token.
    group.kubectl("wait", "--for=condition=Ready", f"pod/{before.coordinator.pod}", "--timeout=60s")

    set_finalizers(group, pod, ["example.com/never"])
    try:
        group.kubectl("delete", "pod", pod, "--wait=false")
        status = group.wait_ready(after_epoch=before.epoch)
        assert (status.restarts, len(group.pods())) == (0, 3)
        group.delete()
        group.wait_gone()
    finally:
        set_finalizers(group, pod, None)


@pytest.mark.slow
def test_a_deleted_cluster_names_no_rank_and_the_job_waits_for_the_last_attempts_lease(apply):
    group = apply("deleted", {"workers": [SLEEPS], "recovery": {"maxRestarts": 0}})
    before = group.wait_ready()
    group.kubectl("delete", "raycluster", group.name)
    status = group.wait_ready(after_epoch=before.epoch)
    failure = status.last_failure
    assert (failure.reason, failure.rank, failure.node) == ("ClusterDeleted", None, None)
    assert not [event for event in group.events() if event["reason"] == "PodDeleted"]
    started = status.condition("Initialized").last_transition_time
    assert seconds(started) >= seconds(status.lease_expiry_time) > seconds(failure.time) + 30


@pytest.mark.slow
def test_a_pod_that_fills_its_own_volume_spends_the_budget(apply):
    fills = {"command": ["sh", "-c", "head -c 20000000 /dev/zero > /data/cache; sleep 3600"]}
    role = fills | with_volume({"emptyDir": {"sizeLimit": "1Mi"}})
    group = apply("full", {"workers": [role], "recovery": {"maxRestarts": 1}})
    status = group.wait(lambda s: s.phase == "Failed", "Failed", timeout=400)
    assert (status.restarts, status.last_failure.reason) == (1, "Evicted")
    assert 'EmptyDir volume "data" exceeds the limit' in status.condition("Stalled").message
    assert sum(event["reason"] == "Evicted" for event in group.events()) == 2


@pytest.mark.slow
def test_a_pod_that_cannot_resolve_the_heads_name_says_so(apply):
    no_dns = {"dnsPolicy": "None", "dnsConfig": {"nameservers": ["127.0.0.1"]}}
    group = apply("no-dns", {"workers": [{"template": {"spec": no_dns}}]})
    status = group.wait(lambda s: reason(s) == "HeadUnreachable", "HeadUnreachable", timeout=240)
    message = status.condition("Ready").message
    assert group.pods("worker")[0]["metadata"]["name"] in message
    assert f"no-dns-head-svc.{group.namespace}.svc" in message


@pytest.mark.slow
def test_a_partition_replaces_a_head_only_if_its_workers_have_lost_it_too(local_cluster, apply):
    near, far, *_ = local_cluster.nodes  # The operator runs on the first.
    whole = apply("whole", {"head": on(far), "workers": [SLEEPS | on(far)]})
    split = apply("split", {"head": on(far), "workers": [SLEEPS | on(near)]})
    before = whole.wait_ready()
    split.wait_ready()
    with local_cluster.partition(near, far):
        whole.wait(lambda s: reason(s) == "CoordinatorUnreachable", "lost contact")
        lost = split.wait(lambda s: s.last_failure, "the head's replacement", timeout=400)
        assert lost.last_failure.reason == "HeadLost"
        assert "has not joined the head again" in lost.last_failure.message
        whole.patch({"timeouts": {"provisioningSeconds": UNREACHABLE_HEAD_SECONDS + 15}})
        whole.wait(lambda s: reason(s, "Stalled") == "CoordinatorUnreachable", "Stalled")
        assert whole.kubectl("get", "pdb", f"-l=kubecollective.io/group={whole.name}", "-o=name")
    status = whole.wait_ready()
    assert (status.epoch, status.restarts, status.workers) == (before.epoch, 0, before.workers)
    assert logs(whole, status.workers[0].pods[0].name).count("] started") == 1


@pytest.mark.slow
def test_a_frozen_coordinator_is_replaced_because_its_probe_fails_too(apply):
    group = apply("frozen", {"workers": [{}], "timeouts": {"teardownSeconds": 5}})
    before = group.wait_ready()
    head = before.coordinator.pod
    coordinator = pids(group, head, ".*entry.py coordinator", "coordinator")
    send_signal(group, head, "STOP", *coordinator, container="ray-head")
    failure = group.wait_ready(after_epoch=before.epoch, timeout=480).last_failure
    assert failure.reason == "HeadLost"
    assert "the container coordinator is not ready" in failure.message


@pytest.mark.slow
def test_a_job_saves_at_its_deadline_and_is_failed(apply):
    saves = "trap 'sleep 3; echo saved; exit' TERM; echo started; sleep 3600 & wait"
    spec = {"workers": [{"command": ["sh", "-c", saves]}], "releaseAfterFinishedSeconds": 600}
    group = apply("deadline", spec)
    pod = group.wait_ready().workers[0].pods[0].name
    wait_for(lambda: "] started" in logs(group, pod), "the job's start")
    group.patch({"timeouts": {"runSeconds": 1}})
    group.wait(lambda s: reason(s, "Stalled") == "DeadlineExceeded", "the deadline")
    wait_for(lambda: "] saved" in logs(group, pod), "the job to save")
    assert group.status.phase == "Failed"
