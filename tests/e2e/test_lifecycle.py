"""Changes of spec, an operator that is killed, and deletion when things are broken."""

from collections import Counter
from datetime import datetime

import pytest

import kubecollective as kc
from hack.groups import manifest
from tests.e2e import operator_control
from tests.e2e.inspection import pids, reason, send_signal, wait_until_nothing_is_left

AWKWARD_NAME = "3.a-name-that-kuberay-would-refuse".ljust(63, "x")


@pytest.mark.slow
def test_an_operator_killed_at_each_step_carries_on_and_makes_nothing_twice(local_cluster, apply):
    group = apply("survivor", {"workers": [{}]})
    for phase in ("Pending", "Provisioning"):
        group.wait(lambda s, phase=phase: s.phase == phase, phase, since=0)
        operator_control.kill(local_cluster)
    group.wait(lambda s: s.coordinator, "the coordinator's first grant")
    operator_control.kill(local_cluster)
    status = group.wait_ready()
    assert (status.epoch, status.restarts, status.last_failure) == (1, 0, None)
    created = group.kubectl("get", "events", "-o=jsonpath={..reason}").split()
    assert (created.count("CreatedHeadPod"), created.count("CreatedWorkerPod")) == (1, 1)
    assert len(group.kubectl("get", "secrets,rayclusters", "-o=name").split()) == 2

    group.delete()
    group.wait(lambda s: s.phase == "Terminating", "the teardown to begin")
    operator_control.kill(local_cluster)
    group.wait_gone()
    wait_until_nothing_is_left(group)
    repeats = Counter(event["reason"] for event in group.events())
    assert [name for name, count in repeats.items() if count > 1] == []


@pytest.mark.slow
def test_a_new_spec_replaces_the_group_whole_and_a_new_policy_does_not(cluster, apply):
    def settings(ctx):
        import os

        return os.environ["GREETING"], os.environ["OWN"], os.path.ismount("/scratch")

    container = {
        "name": "worker",
        "env": [{"name": "OWN", "value": "$(GREETING); `id`"}],
        "volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}],
    }
    pod = {"containers": [container], "volumes": [{"name": "scratch", "emptyDir": {}}]}
    spec = {"env": [{"name": "GREETING", "value": "hi"}], "workers": [{"template": {"spec": pod}}]}
    group = apply(AWKWARD_NAME, spec)
    group.wait_ready()
    client = kc.connect(group.name, group.namespace)
    assert client.run(settings, timeout=60) == [("hi", "hi; `id`", True)]
    assert group.kubectl("diff", "-f=-", input=manifest(group.name, spec)) == ""

    old = {pod["metadata"]["uid"] for pod in group.pods()}
    group.patch({"recovery": {"maxRestarts": 9}, "timeouts": {"teardownSeconds": 8}})
    assert group.wait_ready().epoch == 1

    group.patch({"image": cluster.images.worker_retagged})
    group.wait(lambda s: reason(s) == "SpecChanged", "the replacement to begin", since=0)
    group.wait(lambda s: s.phase == "Pending", "the new cluster")
    assert not old & {pod["metadata"]["uid"] for pod in group.pods()}
    assert group.wait_ready().epoch == 2
    images = {pod["spec"]["containers"][0]["image"] for pod in group.pods()}
    assert images == {cluster.images.worker_retagged}
    client.close()

    # With its coordinator frozen, nothing stops in order. The deadline holds all the same.
    head = group.status.coordinator.pod
    coordinator = pids(group, head, ".*entry.py coordinator", "coordinator")
    send_signal(group, head, "STOP", *coordinator, container="coordinator")
    group.delete()
    gone = group.wait_gone()
    asked = datetime.fromisoformat(gone.group.metadata.deletion_timestamp)
    done = datetime.fromisoformat(gone.group.status.condition("TornDown").last_transition_time)
    assert (done - asked).total_seconds() <= 8 + 1
    assert group.pods() == []
