"""A group that cannot start says why, stalls at its deadline, and goes on when that is fixed."""

import json

import pytest

from hack.cluster import kuberay
from hack.waiting import wait_for
from tests.e2e.inspection import reason

SHORT_DEADLINE = {"provisioningSeconds": 5}


def says(group, expected, words):
    status = group.wait(
        lambda s: reason(s) == expected and words in s.condition("Ready").message,
        f"{expected}, with the words {words!r}",
    )
    assert (status.restarts, status.ready_ranks) == (0, 0)
    wait_for(lambda: expected in [e["reason"] for e in group.events()], f"the Event {expected}")


def test_quota_and_then_scheduling_stall_a_group_until_each_is_fixed(cluster, namespace, apply):
    cluster.kubectl("-n", namespace, "create", "quota", "few", "--hard=pods=0")
    role = {"nodeSelector": {"example.com/pool": namespace}}
    group = apply("stalled", {"workers": [role], "timeouts": SHORT_DEADLINE})
    says(group, "QuotaExceeded", "exceeded quota: few")
    group.wait(lambda s: reason(s, "Stalled") == "QuotaExceeded", "Stalled")

    group.kubectl("delete", "quota", "few")
    says(group, "Unschedulable", "didn't match Pod's node affinity/selector")
    cluster.kubectl("label", "node", cluster.nodes[0], f"example.com/pool={namespace}")
    try:
        assert group.wait_ready().condition("Stalled") is None
    finally:
        cluster.kubectl("label", "node", cluster.nodes[0], "example.com/pool-")


def test_a_bad_image_is_named_for_what_is_wrong_with_it(cluster, apply):
    def with_image(name, image):
        timeouts = SHORT_DEADLINE | {"teardownSeconds": 3600}
        return apply(name, {"image": image, "workers": [{}], "timeouts": timeouts})

    absent = with_image("absent", "localhost/no-such-image:1")
    no_ray = with_image("no-ray", cluster.images.without_ray)
    no_torch = with_image("no-torch", cluster.images.without_torch)
    says(absent, "ImagePullFailed", "localhost/no-such-image:1")
    says(no_ray, "NoRay", "Install `ray[default]`")
    says(no_torch, "NoTorch", "Install `torch`")
    no_torch.wait(lambda s: reason(s, "Stalled") == "NoTorch", "Stalled")

    # Its worker is in an init container that ignores SIGTERM, which must not hold the deletion up.
    no_ray.delete()
    no_ray.wait_gone(timeout=150)


def test_a_ray_cluster_that_belongs_to_somebody_else_is_left_alone(cluster, namespace, apply):
    template = {"spec": {"containers": [{"name": "ray", "image": "localhost/theirs:1"}]}}
    theirs = {
        "apiVersion": "ray.io/v1",
        "kind": "RayCluster",
        "metadata": {"name": "taken"},
        "spec": {"suspend": True, "headGroupSpec": {"template": template}},
    }
    cluster.kubectl("-n", namespace, "create", "-f=-", input=json.dumps(theirs))
    group = apply("taken", {"workers": [{}]})
    says(group, "NameTaken", "belongs to something else")
    group.delete()
    group.wait_gone()
    found = json.loads(group.kubectl("get", "raycluster", "taken", "-o=json"))
    assert "ownerReferences" not in found["metadata"]


@pytest.mark.usefixtures("local_cluster")
@pytest.mark.slow
def test_a_missing_kuberay_is_named(cluster, apply):
    def serve(served):
        patch = [{"op": "replace", "path": "/spec/versions/0/served", "value": served}]
        cluster.kubectl("patch", "crd/rayclusters.ray.io", "--type=json", "-p", json.dumps(patch))

    def scale(replicas):
        target = (kuberay.DEPLOYMENT, "-n", kuberay.NAMESPACE)
        cluster.kubectl("scale", *target, f"--replicas={replicas}")
        pods = ("get", "pods", "-n", kuberay.NAMESPACE, "-o=name")
        wait_for(lambda: len(cluster.kubectl(*pods).split()) == replicas, "KubeRay's pods")

    try:
        scale(0)
        serve(False)
        group = apply("orphan", {"image": "localhost/no-such-image:1", "workers": [{}]})
        says(group, "KubeRayMissing", "Install KubeRay")
        serve(True)
        says(group, "KubeRayMissing", "Check that its operator runs")
    finally:
        serve(True)
        scale(1)
    group.wait(lambda _: group.pods(), "KubeRay to make the pods")
